"""A fallback whose clients take different kinds of file."""

import pytest
from agentloop_gemini.testing import gemini_reply

from agentloop import Agent, Fallback, Settings, build_client
from agentloop.errors import ConfigurationError, ProviderUnavailable
from agentloop.testing import Reply
from agentloop.transcript import AudioPart

PROMPT = ["What is said?", AudioPart.from_bytes(b"RIFF\0\0\0\0WAVEfmt " + bytes(40), "audio/wav")]


@pytest.fixture
def fallback(server):
    def client(name):
        env = {f"{name.upper()}_API_KEY": "fake-key", f"{name.upper()}_BASE_URL": server.url}
        return build_client(Settings.from_env(env | {"LLM_MAX_ATTEMPTS": "1"}, model=name))

    return lambda *names: Fallback(*map(client, names))


def test_a_client_that_cannot_take_a_file_is_passed_over(fallback, server, mode):
    server.add(gemini_reply("Hello."))
    with fallback("anthropic", "gemini") as client:
        result = mode.run(Agent(client=client), PROMPT)
    assert (result.text, result.summary.failed_attempts) == ("Hello.", ())


def test_an_outage_of_the_only_able_client_is_raised_as_itself(fallback, server, mode):
    server.add(Reply("", 503))
    with fallback("gemini", "anthropic") as client, pytest.raises(ProviderUnavailable) as caught:
        mode.run(Agent(client=client), PROMPT)
    assert len(caught.value.attempt_log) == 1


def test_a_file_that_no_client_takes_is_named(fallback):
    client = fallback("anthropic", "anthropic")
    with client, pytest.raises(ConfigurationError, match="audio in message 1"):
        Agent(client=client).run(PROMPT)
