"""Run as a program: the shop's model, failing a fifth of its requests, until its input ends."""

import sys
from dataclasses import replace
from random import Random

import shop

from agentloop.testing import Reply, ScriptedServer


def cut_short(reply, end):
    return replace(reply, chunks=reply.chunks and reply.chunks[:1], end=end)


FAULTS = [
    lambda reply: Reply({"error": {"message": "Oops."}}, 500),
    lambda reply: Reply("<html>Bad gateway</html>", 502),
    lambda reply: Reply({"error": {"message": "Slow down."}}, 429, {"retry-after": "0"}),
    lambda reply: Reply({"error": {"message": "No."}}, 400),
    lambda reply: Reply({"error": {"message": "Overloaded.", "code": 503}}),
    lambda reply: Reply('{"choices": [', headers={"content-type": "application/json"}),
    lambda reply: Reply(raw=True, end="close"),
    lambda reply: cut_short(reply, "close"),
    lambda reply: cut_short(reply, "reset"),
    lambda reply: cut_short(reply, "hang"),
]


def main():
    random = Random(0)

    def serve(request):
        server.requests.clear()
        reply = shop.answer(request)
        return random.choice(FAULTS)(reply) if random.random() < 0.2 else reply

    with ScriptedServer(default=serve) as server:
        print(server.url, flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    main()
