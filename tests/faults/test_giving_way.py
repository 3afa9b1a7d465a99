"""A silent or failed provider leaves time for the next attempt. One that sends is never cut."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from agentloop_openai.testing import chat_reply
from scenes import chat_env

from agentloop import Agent, Settings, build_client
from agentloop.fallback import Fallback
from agentloop.testing import MODES, Reply, ScriptedServer, altered, call

pytestmark = pytest.mark.lengthy

DEADLINE_SECONDS = 4.0


def run(mode, next_attempt, first_reply, second_reply):
    """The answer and the number of attempts, where the second is a retry or a fallback."""

    def client(attempts):
        return build_client(Settings.from_env(chat_env(server, LLM_MAX_ATTEMPTS=attempts)))

    with ScriptedServer(first_reply, second_reply) as server:
        both = client("2") if next_attempt == "retry" else Fallback(client("1"), client("1"))
        with both:
            result = mode.run(Agent(client=both, deadline_seconds=DEADLINE_SECONDS))
    return result, len(server.requests)


def outcomes(first_reply):
    """In every mode and both ways, side by side, because they mostly wait."""
    ways = [(mode, way) for mode in MODES for way in ("retry", "fallback")]
    with ThreadPoolExecutor(len(ways)) as threads:
        done = threads.map(lambda way: run(*way, first_reply, chat_reply("Second.")), ways)
        return {(result.text, attempts) for result, attempts in done}


@pytest.mark.parametrize(
    "silence", [Reply(raw=True, end="hang"), Reply("{", end="hang")], ids=["at once", "in the body"]
)
def test_a_silent_provider_leaves_time_for_a_retry_or_a_fallback(silence):
    assert outcomes(silence) == {("Second.", 2)}


def test_a_provider_that_keeps_sending_is_not_cut():
    def pinging(reply):
        def pieces():
            while time.monotonic() < until:
                yield b" " if reply.chunks is None else b": ping\n\n"
            yield b"".join(reply.pieces())

        until = time.monotonic() + 0.82 * DEADLINE_SECONDS  # a silent one gives way at 0.8
        return reply.in_pieces(pieces(), gap_seconds=0.02)

    assert outcomes(altered(chat_reply("First."), pinging)) == {("First.", 1)}


@pytest.mark.parametrize("next_attempt", ["retry", "fallback"])
def test_a_reply_that_stops_with_an_error_is_asked_for_again(mode, next_attempt):
    usage = {"prompt_tokens": 100, "completion_tokens": 7}
    failed = chat_reply("Hal", call("add", a=1), finish="error", usage=usage)
    result, attempts = run(mode, next_attempt, failed, chat_reply("Second.", usage=usage))
    assert (result.text, attempts, len(result.transcript.messages)) == ("Second.", 2, 2)
    assert result.summary.usage.output_tokens == 14
