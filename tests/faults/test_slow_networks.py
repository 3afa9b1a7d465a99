"""Dead addresses and slow uploads. The timeout measures silence, in both directions."""

import socket
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import pytest

from agentloop import errors
from agentloop.testing import MODES
from agentloop.wire.http import _pool

pytestmark = pytest.mark.lengthy

MIB = 2**20
REPLY = b'{"choices": [{"message": {"content": "Got it."}, "finish_reason": "stop"}]}'
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"


@pytest.fixture
def dead_port():
    """A listener whose backlog is full, so that it drops packets as a broken route does."""
    with ExitStack() as opened:
        listener = opened.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
        for _ in range(3):
            filler = opened.enter_context(socket.socket())
            filler.setblocking(False)
            filler.connect_ex(listener.getsockname())
        yield listener.getsockname()[1]


def test_a_name_with_several_dead_addresses_reaches_its_live_one(own, mode, dead_port, monkeypatch):
    dead, dialled = ["127.0.0.2", "127.0.0.3", "127.0.0.4"], []
    look_up, connect = socket.getaddrinfo, socket.socket.connect

    def addresses(name, port, *arguments, **options):
        hosts = [*dead, "127.0.0.1"]
        return [look_up(host, port, type=socket.SOCK_STREAM)[0] for host in hosts]

    def route(self, address):
        dialled.append(address[0])
        connect(self, ("127.0.0.1", dead_port if address[0] in dead else address[1]))

    monkeypatch.setattr(socket, "getaddrinfo", addresses)
    monkeypatch.setattr(socket.socket, "connect", route)
    monkeypatch.setattr(_pool, "CONNECT_SECONDS_PER_ADDRESS", 0.1)
    own.server.add(own.reply("Hi"))
    url = own.server.url.replace("127.0.0.1", "provider.invalid")
    agent = own.agent(url=url, env={"LLM_MAX_ATTEMPTS": "1"}, deadline_seconds=8)
    assert (mode.run(agent).text, dialled) == ("Hi", [*dead, "127.0.0.1"])


@contextmanager
def slow_reader(seconds_per_mib, stall_after=float("inf")):
    """The URL of a server that takes a request's first 16 MiB slowly, and the rest at once.

    The rest stands for what the kernel buffers, which no client can see leaving.
    """

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            head = b"\n".join(iter(lambda: self.rfile.readline().strip().lower(), b""))
            length, taken = int(head.partition(b"content-length:")[2].split()[0]), 0
            with suppress(OSError):
                while piece := self.rfile.read(min(MIB, length - taken)):
                    taken += len(piece)
                    if taken >= stall_after:
                        return ended.wait()
                    time.sleep(seconds_per_mib * (taken <= 16 * MIB))
                self.wfile.write(HEAD % len(REPLY) + REPLY)

    ended = threading.Event()
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**17)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            ended.set()
            server.shutdown()


def test_a_slow_but_steady_upload_is_not_timed_out(each_transport):
    def check(mode):
        env = {"LLM_TIMEOUT_SECONDS": "1.2", "LLM_MAX_ATTEMPTS": "1"}
        agent = each_transport.agent(url=url, env=env, system="x" * 20 * MIB)
        assert mode.run(agent).text == "Got it."

    with slow_reader(0.1) as url, ThreadPoolExecutor() as threads:
        list(threads.map(check, [mode for mode in MODES if not mode.streamed]))


def test_a_stalled_upload_is_timed_out(each_transport, mode):
    env = {"LLM_TIMEOUT_SECONDS": "0.2", "LLM_MAX_ATTEMPTS": "1"}
    with slow_reader(0, stall_after=MIB) as url:
        error = each_transport.failure(mode, url=url, env=env, system="x" * 12 * MIB)
    assert (type(error), error.phase, error.request_sent) == (errors.ProviderTimeout, "send", True)
