"""No server can hold a run past its deadline, and one that shows signs of life is waited for."""

import gc
import gzip
import socket
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, repeat

import pytest

from agentloop import errors
from agentloop.testing import MODES, Reply, altered

pytestmark = pytest.mark.lengthy

# For a deadline of 0.1 s, with four runs side by side on a busy machine.
ALLOWED_SECONDS = 1.0
SSE = {"content-type": "text/event-stream"}
STALLS = {
    "silence": lambda: Reply(raw=True, end="hang"),
    "silence in the body": lambda: Reply("{", end="hang"),
    "dripping headers": lambda: Reply(
        chunks=chain([b"HTTP/1.1 200 OK\r\nx: "], repeat(b"x")), raw=True, gap_seconds=0.01
    ),
    "comments": lambda: Reply(chunks=repeat(b": wait\n\n"), headers=SSE, gap_seconds=0.01),
    "a dripping error": lambda: Reply(chunks=repeat(b" "), status=500, gap_seconds=0.01),
}


@pytest.fixture(autouse=True)
def _sweep_up_after_httpx(request):
    """httpx leaves a connection to the garbage collector if it is cancelled while opening it."""
    if "_async" not in request.node.name:
        yield
        return
    warnings.simplefilter("ignore", ResourceWarning)  # pytest restores the filters
    yield
    gc.collect()


def in_every_mode(check):
    """Side by side, because these tests mostly wait."""
    with ThreadPoolExecutor(len(MODES)) as pool:
        list(pool.map(check, MODES))


def ends_at_its_deadline(make_agent):
    def check(mode):
        agent = make_agent()
        began = time.monotonic()
        with pytest.raises(errors.LoopBudgetExceeded) as caught:
            mode.run(agent)
        assert caught.value.summary.status == "deadline_exceeded"
        assert time.monotonic() - began < ALLOWED_SECONDS

    gc.collect()  # a full collection of a long test session would take much of the allowance
    in_every_mode(check)


@pytest.mark.parametrize("stall", STALLS)
def test_a_stalling_server_cannot_move_the_deadline(scene, stall):
    scene.server.default = lambda request: STALLS[stall]()
    ends_at_its_deadline(lambda: scene.agent(deadline_seconds=0.1))


def test_a_small_reply_that_inflates_to_much_work_cannot_move_the_deadline(each_transport):
    body = gzip.compress(b"\n" * 90 * 2**20, 1)
    each_transport.server.default = Reply(body, headers={**SSE, "content-encoding": "gzip"})
    ends_at_its_deadline(lambda: each_transport.agent(deadline_seconds=0.1))


@pytest.mark.parametrize(("scheme", "size"), [("https", 1), ("http", 2**23)], ids=["tls", "send"])
def test_a_server_that_never_reads_cannot_move_the_deadline(each_transport, scheme, size):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        url = f"{scheme}://127.0.0.1:{deaf.getsockname()[1]}"
        ends_at_its_deadline(
            lambda: each_transport.agent(url=url, deadline_seconds=0.1, system="x" * size)
        )


def test_a_slow_name_lookup_cannot_move_the_deadline(own, monkeypatch):
    def never(*arguments, **options):
        time.sleep(2 * ALLOWED_SECONDS)
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", never)
    began = time.monotonic()
    with pytest.raises(errors.LoopBudgetExceeded):
        own.agent(deadline_seconds=0.05).run("Hello")
    assert time.monotonic() - began < ALLOWED_SECONDS


def test_silence_is_a_timeout_that_is_retried(each_transport):
    def check(mode):
        env = {"LLM_TIMEOUT_SECONDS": "0.05", "LLM_MAX_ATTEMPTS": "2"}
        with pytest.raises(errors.ProviderTimeout) as caught:
            mode.run(each_transport.agent(env=env))
        assert len(caught.value.attempt_log) == 2

    each_transport.server.default = Reply("{", end="hang")
    in_every_mode(check)


def test_pings_keep_a_long_turn_from_timing_out(scene):
    def after_pings(reply):
        ping = b" " if reply.chunks is None else b": ping\n\n"
        return reply.in_pieces([*[ping] * 16, b"".join(reply.pieces())], gap_seconds=0.05)

    def check(mode):
        agent = scene.agent(env={"LLM_TIMEOUT_SECONDS": "0.7", "LLM_MAX_ATTEMPTS": "1"})
        assert mode.run(agent).text == "Thought."

    scene.server.default = altered(scene.reply("Thought."), after_pings)
    in_every_mode(check)
