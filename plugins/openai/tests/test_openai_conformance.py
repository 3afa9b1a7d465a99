from typing import ClassVar

from agentloop_openai import compatible, openai
from agentloop_openai.testing import CHAT_SAMPLES, RESPONSES_SAMPLES, chat_reply, responses_reply

from agentloop.testing import conformance

OPENAI = {"OPENAI_BASE_URL": "{url}", "OPENAI_API_KEY": "{key}"}


class TestResponses(conformance.ProviderConformance):
    factory = openai
    variables = OPENAI
    reply = responses_reply
    samples = RESPONSES_SAMPLES


class TestChatCompletions(conformance.ProviderConformance):
    factory = openai
    variables = OPENAI | {"OPENAI_API": "completions", "OPENAI_MODEL": "gpt-5.4"}
    reply = chat_reply
    samples = CHAT_SAMPLES


class TestCompatible(conformance.ProviderConformance):
    factory = compatible
    variables: ClassVar = {
        "COMPATIBLE_BASE_URL": "{url}",
        "COMPATIBLE_API_KEY": "{key}",
        "COMPATIBLE_MODEL": "scripted",
    }
    reply = chat_reply
    samples = CHAT_SAMPLES
