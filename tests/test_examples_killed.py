"""The support desk and the coding agent, each killed midway and finished by another process."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from threading import Event

import pytest
from agentloop_openai.testing import chat_reply
from scenes import chat_env

from agentloop.testing import Reply, call

pytestmark = pytest.mark.lengthy

EXAMPLES = Path(__file__).parents[1] / "docs/examples"


class Program:
    def __init__(self, name, env, folder):
        self.command = [sys.executable, EXAMPLES / name]
        self.options = {"env": env, "cwd": folder, "text": True, "stdout": subprocess.PIPE}

    def run(self, *arguments):
        command = [*self.command, *arguments]
        return subprocess.run(command, check=True, input="", **self.options).stdout

    @contextmanager
    def killed(self, *arguments):
        command = [*self.command, *arguments]
        with subprocess.Popen(command, stdin=subprocess.PIPE, **self.options) as process:
            try:
                yield process
            finally:
                process.kill()


def hanging(reached):
    return lambda request: reached.set() or Reply(raw=True, end="hang")


def offered(request):
    return [each["function"]["name"] for each in request.json["tools"]]


def test_the_support_desk(server, tmp_path):
    desk, reached = Program("support_desk.py", chat_env(server), tmp_path), Event()
    calls = [call("repairs"), call("triage"), call("billing"), call("find_order", order_id="7")]
    calls.append(call("refund", order_id="7", cents=2500))
    server.add(*map(chat_reply, calls), hanging(reached), chat_reply("You get 500 cents back."))
    assert "2500" in desk.run("say", "bolt", "ada", "It leaks. Card: 4111 1111 1111 1111")
    with desk.killed("review", "bolt", "ada", "500"):
        assert reached.wait(60)
    assert desk.run("recover") == "bolt/ada You get 500 cents back.\n"
    assert (tmp_path / "refunds.txt").read_text() == "bolt/ada 7 500\n"
    assert offered(server.requests[1]) == ["find_order", "triage"]
    assert server.requests[-1].json["messages"][0]["content"] == "For Bolt, you handle payments."
    assert server.requests[-1].body == server.requests[-2].body
    files = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(b"4111 1111" in each for each in [*files, *(r.body for r in server.requests)])

    server.add(chat_reply(call("repairs")), chat_reply("Booked."))
    desk.run("say", "acme", "bob", "It leaks.")
    assert "book_repair" in offered(server.requests[-1])


def test_the_coding_agent(server, tmp_path):
    (tmp_path / "app.py").write_text("pass\n" * 600)
    coder = Program("coding_agent.py", chat_env(server, CONTEXT_TOKENS="1500"), tmp_path)
    reached, told = Event(), []
    lead = [*(call("read_file", path="app.py") for _ in range(2)), call("tester", task="Test it.")]
    lead = [*map(chat_reply, lead), chat_reply("All green.")]
    tester = [chat_reply(call("shell", command="echo 3 passed | tee -a runs.txt"))]
    tester += [hanging(reached), chat_reply("They pass.")]

    def answer(request):
        told.append(request.json["messages"])
        if "tools" not in request.json:
            return chat_reply("I read app.py.")(request)
        return (lead if "tester" in offered(request) else tester).pop(0)(request)

    server.default = answer
    with coder.killed("Make the tests pass.") as process:
        assert reached.wait(60)
        print("Then tidy up.", file=process.stdin, flush=True)
        shown = list(iter(process.stdout.readline, "[sent]\n"))
    assert {"[compacted]\n", "    | '3 passed'\n"} <= set(shown)
    ending = coder.run()
    assert ending.endswith(f"All green. [{15 * (len(told) - 1)} tokens in all]\n")
    assert (tmp_path / "runs.txt").read_text() == "3 passed\n"
    assert [message["content"] for message in told[-1][-2:]] == ["They pass.", "Then tidy up."]
    assert sum("Summarise" in str(messages) for messages in told) == 1
