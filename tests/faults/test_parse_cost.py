"""Small replies that would cost much to parse, in a process with a cap on memory and CPU time."""

import gzip
import subprocess
import sys

import pytest
from scenes import chat_env

from agentloop.testing import Reply

pytestmark = pytest.mark.lengthy

PROGRAM = """
import os, resource, sys
from agentloop import Agent, AgentLoopError

resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
options = {"output_type": dict[str, list]} if sys.argv[1] == "typed answer" else {}
try:
    with Agent.from_env(os.environ, max_iterations=1) as agent:
        agent.run("Hello", **options)
except AgentLoopError as error:
    print(type(error).__name__, error)
"""
MANY = 30_000_000
PLAIN = b'{"choices":[{"message":{%b},"finish_reason":"stop"}]}'
EVENT = b'data: {"choices":[{"delta":{%b}}]}\n\n'
END = b'data: {"choices":[{"delta":{},"finish_reason":"stop"}]}\n\ndata: [DONE]\n\n'
CALL = b'"tool_calls":[{"index":0,"id":"c","function":{"name":"f","arguments":"%b"}}]'
DISGUISED = rb"\u007b}\u002c"  # "{}," with its marks escaped

REPLIES = {
    "lists": lambda: b'{"choices":[' + b"[]," * MANY + b"[]]}",
    "arguments": lambda: PLAIN % CALL % (b"[" + b"[]," * MANY + b"[]]"),
    "disguised arguments": lambda: PLAIN % CALL % (b"[" + DISGUISED * 7_000_000 + b"0]"),
    "one event": lambda: EVENT % (b'"x":[' + b"[]," * MANY + b"[]]"),
    "many events": lambda: EVENT % (b'"x":[' + b"[]," * 1000 + b"[]]") * 30_000 + END,
    "arguments in many events": lambda: (
        EVENT % CALL % b"[" + EVENT % CALL % (b"[]," * 1000) * 3000 + EVENT % CALL % b"0]" + END
    ),
    "an event of many lines": lambda: b"data:[]\n" * 12_000_000 + b"\n",
    "many disguised calls": lambda: (
        PLAIN
        % (
            b'"tool_calls":[%b]'
            % b",".join(
                [b'{"function":{"name":"f","arguments":"{\\"a\\":[%b0]}"}}' % (DISGUISED * 900_000)]
                * 8
            )
        )
    ),
    "many calls": lambda: (
        PLAIN % (b'"tool_calls":[%b]' % b",".join([b'{"function":{"name":"f"}}'] * 600_000))
    ),
    "typed answer": lambda: PLAIN % (b'"content":"{\\"a\\":[%b0]}"' % (DISGUISED * 7_000_000)),
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")
@pytest.mark.parametrize("kind", REPLIES)
def test_a_costly_reply_is_refused_within_a_gigabyte_and_ten_seconds(server, kind):
    body = REPLIES[kind]()
    content_type = "text/event-stream" if body.startswith(b"data:") else "application/json"
    headers = {"content-type": content_type, "content-encoding": "gzip"}
    server.default = Reply(gzip.compress(body, 1), headers=headers)
    command = [sys.executable, "-c", PROGRAM, kind]
    done = subprocess.run(command, env=chat_env(server), capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("ResponseInvalid"), done.stdout
    assert (" more than " in done.stdout, len(server.requests)) == (True, 1)
