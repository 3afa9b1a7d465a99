"""`chat` and `run` on a pseudo-terminal, with keys typed at them."""

from pathlib import Path

import pytest
from agentloop_openai.testing import chat_reply

from agentloop.testing import Reply, call

pytestmark = pytest.mark.lengthy

UP, ALT_ENTER = "\x1b[A", "\x1b\r"


def delta(text):
    return {"choices": [{"index": 0, "delta": {"content": text}}]}


@pytest.mark.parametrize("options", [[], ["--no-save"], ["--plain"]], ids=str)
def test_ctrl_c_stops_a_turn_and_keeps_the_conversation(terminal, server, options):
    server.add(chat_reply("One."), Reply.sse([delta("Endless")], end="hang"), chat_reply("Two."))
    child = terminal("chat", *options)
    child.answer("you>", f"First{ALT_ENTER}line\r")
    child.expect_exact("completed")
    child.answer("you>", "Second\r")
    child.answer("Endless", "\x03")
    child.expect_exact("cancelled")
    child.answer("you>", "/continue\r")
    child.expect_exact("Two.")
    child.answer("you>", "\x04")
    assert child.finish() == 0
    sent = [message["content"] for message in server.requests[2].json["messages"]]
    seen = [] if "--plain" in options else ["Endless", sent[-1]]
    assert sent == ["First\nline", "One.", "Second", *seen]


def test_chat_recalls_earlier_prompts_and_asks_about_each_call(agentloop, terminal, server):
    server.add(chat_reply("No."), chat_reply(call("refund", order="7"), call("refund", order="8")))
    server.add(chat_reply("One refunded."))
    agentloop("run", "-t", "tools.py", "Refund")
    child = terminal("chat", "last")
    child.answer("you>", f"{UP} both\r")
    child.answer("Allow it?", "y\r")
    child.answer("Allow it?", "n\r")
    child.answer("why", "Too old\r")
    child.expect_exact("One refunded.")
    child.answer("you>", "/exit\r")
    assert (child.finish(), Path("refunds.txt").read_text()) == (0, "7;")
    messages = server.requests[2].json["messages"]
    assert messages[2]["content"] == "Refund both"
    assert "Too old" in messages[-1]["content"]


def test_approvals_do_not_renew_the_spend_limit(terminal, server):
    server.default = chat_reply(call("refund", order="7"))
    child = terminal("run", "-t", "tools.py", "--spend-tokens", "20", "Go")
    child.answer("Allow it?", "y\r")
    child.answer("Allow it?", "y\r")
    assert (child.finish(), len(server.requests)) == (5, 2)
    assert "spent 30 tokens" in child.before


def test_a_terminal_is_told_of_discarded_text_and_obeys_no_escape(terminal, server):
    server.add(Reply.sse([delta("Wrong")]), chat_reply("\x1b", "[2Ja\r", "\nb\r", "c"))
    child = terminal("run", "Go", NO_COLOR="1")
    assert child.finish() == 0
    assert child.before.startswith("Wrong\r\nThe reply above was cut short")
    assert "\\x1b[2Ja\r\r\nb\\rc\r\n" in child.before
    assert "\x1b" not in child.before


def test_chat_in_a_pipe_points_to_run(agentloop):
    assert "use agentloop run" in agentloop("chat").err
