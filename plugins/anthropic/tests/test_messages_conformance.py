from typing import ClassVar

from agentloop_anthropic import anthropic
from agentloop_anthropic.testing import SAMPLES, messages_reply

from agentloop.testing import conformance


class TestAnthropic(conformance.ProviderConformance):
    factory = anthropic
    variables: ClassVar = {"ANTHROPIC_BASE_URL": "{url}", "ANTHROPIC_API_KEY": "{key}"}
    reply = messages_reply
    samples = SAMPLES
