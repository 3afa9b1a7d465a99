from typing import ClassVar

from agentloop_openai.testing import chat_reply
from agentloop_openrouter import openrouter
from agentloop_openrouter.testing import SAMPLES

from agentloop.testing import conformance


class TestOpenRouter(conformance.ProviderConformance):
    factory = openrouter
    variables: ClassVar = {"OPENROUTER_BASE_URL": "{url}", "OPENROUTER_API_KEY": "{key}"}
    reply = chat_reply
    samples = SAMPLES
