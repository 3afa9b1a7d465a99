"""`chat` and `run` on a pseudo-terminal, with keys typed at them."""

import os
import sys
from pathlib import Path

import pexpect
import pytest
from agentloop_openai.testing import chat_reply

from agentloop.testing import Reply, call

UP, ALT_ENTER = "\x1b[A", "\x1b\r"


def delta(text):
    return {"choices": [{"index": 0, "delta": {"content": text}}]}


@pytest.fixture
def start():
    children = []

    def spawn(*arguments, **variables):
        env = {**os.environ, "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", **variables}
        command = ["-m", "agentloop_console", *arguments]
        children.append(pexpect.spawn(sys.executable, command, env=env, encoding="utf-8"))
        return children[-1]

    yield spawn
    for child in children:
        child.close(force=True)


def type_at(child, question, keys):
    child.expect_exact(question)
    child.send(keys)


def finish(child):
    child.expect(pexpect.EOF)
    child.wait()
    return child.exitstatus


@pytest.mark.parametrize("options", [[], ["--no-save"]], ids=["saved", "unsaved"])
def test_ctrl_c_stops_a_turn_and_keeps_the_conversation(start, server, options):
    server.add(chat_reply("One."), Reply.sse([delta("Endless")], end="hang"), chat_reply("Two."))
    child = start("chat", *options)
    type_at(child, "you>", f"First{ALT_ENTER}line\r")
    child.expect_exact("completed")
    type_at(child, "you>", "Second\r")
    type_at(child, "Endless", "\x03")
    child.expect_exact("cancelled")
    type_at(child, "you>", "/continue\r")
    child.expect_exact("Two.")
    type_at(child, "you>", "\x04")
    assert finish(child) == 0
    sent = [message["content"] for message in server.requests[2].json["messages"]]
    assert sent == ["First\nline", "One.", "Second"]


def test_chat_recalls_earlier_prompts_and_asks_about_each_call(agentloop, start, server):
    server.add(chat_reply("No."), chat_reply(call("refund", order="7"), call("refund", order="8")))
    server.add(chat_reply("One refunded."))
    agentloop("run", "-t", "tools.py", "Refund")
    child = start("chat", "last")
    type_at(child, "you>", f"{UP} both\r")
    type_at(child, "Allow it?", "y\r")
    type_at(child, "Allow it?", "n\r")
    type_at(child, "why", "Too old\r")
    child.expect_exact("One refunded.")
    type_at(child, "you>", "/exit\r")
    assert (finish(child), Path("refunds.txt").read_text()) == (0, "7;")
    messages = server.requests[2].json["messages"]
    assert messages[2]["content"] == "Refund both"
    assert "Too old" in messages[-1]["content"]


def test_approvals_do_not_renew_the_spend_limit(start, server):
    server.default = chat_reply(call("refund", order="7"))
    child = start("run", "-t", "tools.py", "--spend-tokens", "20", "Go")
    type_at(child, "Allow it?", "y\r")
    type_at(child, "Allow it?", "y\r")
    assert (finish(child), len(server.requests)) == (5, 2)
    assert "spent 30 tokens" in child.before


def test_a_terminal_is_told_of_discarded_text_and_obeys_no_escape(start, server):
    server.add(Reply.sse([delta("Wrong")]), chat_reply("\x1b", "[2Ja\r", "\nb\r", "c"))
    child = start("run", "Go", NO_COLOR="1")
    assert finish(child) == 0
    assert child.before.startswith("Wrong\r\nThe reply above was cut short")
    assert "\\x1b[2Ja\r\r\nb\\rc\r\n" in child.before
    assert "\x1b" not in child.before


def test_chat_in_a_pipe_points_to_run(agentloop):
    assert "use agentloop run" in agentloop("chat").err
