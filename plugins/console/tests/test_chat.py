"""`chat` on a pseudo-terminal: commands, steering, progress and approvals."""

import json
import sys
import time
from pathlib import Path

import pytest
from agentloop_openai.testing import chat_reply

from agentloop.testing import call

pytestmark = pytest.mark.lengthy

SLOW = """
import os, time
from agentloop import current_call, tool

def build() -> str:
    current_call().emit("step 1\\nstep 2\\n")
    while not (os.path.exists("go") or current_call().cancelled):
        time.sleep(0.01)
    return "built"

@tool(needs_approval=True)
def write(text: str, copies: int) -> str:
    return repr(text * copies)

@tool(ends_run=True)
def submit() -> str:
    return "first line\\n" * 20 + "last line"
"""


@pytest.fixture
def chat(terminal):
    Path("slow.py").write_text(SLOW)
    return lambda *options: terminal("chat", "-t", "slow.py", "-t", "tools.py", *options)


def sent(server, number):
    return [message.get("content") for message in server.requests[number].json["messages"]]


def test_commands_never_reach_the_model(chat, server):
    server.default = chat_reply("Yes.")
    user = chat()
    for line, answer in [
        ("/help", "/fork [N]"),
        ("/hlep me", "/hlep is no command"),
        ("/clear all", "takes nothing"),
        ("/fork", "nothing to fork"),
        ("/cost", "Nothing has been spent"),
        ("/model nobody", "No provider named"),
        ("/etc/hosts is odd", "completed"),
        ("//tmp is full", "completed"),
        ("/fork 3", "up to 2"),
        ("/cost", "30 tokens"),
    ]:
        user.answer("you>", f"{line}\r")
        user.expect_exact(answer)
    assert len(server.requests) == 2
    assert sent(server, 1) == ["/etc/hosts is odd", "Yes.", "/tmp is full"]


def test_model_fork_and_clear_leave_each_conversation_whole(agentloop, chat, server):
    server.default = chat_reply("Yes.")
    user = chat()
    for line in ["One", "/model compatible:big", "Two", "/fork 1", "Three", "/clear", "Four"]:
        user.answer("you>", f"{line}\r")
        user.expect(r"completed|Talking to|This is a")
    user.answer("you>", "/exit\r")
    assert user.finish() == 0
    assert [each.json["model"] for each in server.requests] == ["scripted", "big", "big", "big"]
    assert (sent(server, 2), sent(server, 3)) == (["One", "Yes.", "Three"], ["Four"])
    listed = agentloop("runs", "--json").json
    assert [each["tokens"] for each in listed] == [15, 15, 30]
    agentloop("resume", listed[2]["id"], "More")
    assert (server.requests[4].json["model"], len(sent(server, 4))) == ("big", 5)


def test_a_fork_cannot_run_a_call_that_waits_in_the_original(agentloop, chat, server):
    server.add(chat_reply(call("refund", order="7")), chat_reply("Fine."))
    user = chat()
    user.answer("you>", "Refund\r")
    user.answer("Allow it?", "\x03")
    user.answer("you>", "/fork\r")
    user.expect_exact("This is a copy")
    user.answer("you>", "/continue\r")
    user.expect_exact("completed")
    assert "was not run" in sent(server, 1)[-1]
    statuses = [each["status"] for each in agentloop("runs", "--json").json]
    assert statuses == ["completed", "awaiting_approval"]


def test_what_is_typed_during_a_turn_steers_it_or_stays_in_the_line(agentloop, chat, server):
    server.add(chat_reply(call("build")), chat_reply("**Built** it."), chat_reply("Yes."))
    user = chat()
    user.answer("you>", "Build\r")
    user.answer("step 2", "Test too\r/cost\r")
    user.expect_exact("must wait")
    while "Test too" not in agentloop("show", "last").out:  # another thread sends it
        time.sleep(0.01)
    Path("go").touch()
    user.expect_exact("\x1b[1mBuilt\x1b[0m it.")
    user.expect_exact("completed")
    user.answer("/cost", "\r")
    user.expect_exact("30 tokens")
    assert sent(server, 1)[-2:] == ["built", "Test too"]


def test_a_tool_that_ends_the_turn_shows_its_whole_result(chat, server):
    server.add(chat_reply(call("submit")))
    user = chat()
    user.answer("you>", "Go\r")
    user.expect_exact("last line")
    user.answer("you>", "/continue\r")
    user.expect_exact("nothing to continue")


def test_a_long_call_is_readable_and_can_be_edited_until_it_fits(chat, server):
    text = "def main():\n    pass  # " + "x" * 80
    server.add(chat_reply(call("write", text=text, copies=1)), chat_reply("Done."))
    user = chat()
    user.answer("you>", "Write\r")
    user.expect_exact("│ def main():\r\n  │     pass")
    for copies in ['"many"', "2"]:
        user.answer("Allow it?", "e\r")
        user.answer("pass", "!\r")
        user.answer("(JSON)", f"\x15{copies}\r")
        user.expect_exact("It is now")
        user.answer("Allow it?", "y\r")
        user.expect_exact("Done." if copies == "2" else "cannot be used")
    assert sent(server, 1)[-1].endswith(repr(f"{text}!" * 2))


def test_always_covers_one_tool_and_does_not_lift_the_limits(chat, server):
    server.add(chat_reply(call("refund", order="1")), chat_reply(call("write", text="", copies=1)))
    server.default = chat_reply(call("refund", order="2"))
    user = chat("--max-iterations", "3")
    user.answer("you>", "Go\r")
    user.answer("Allow it?", "\r")
    user.answer("Allow it?", "a\r")
    user.expect_exact("asks to run write")
    user.answer("Allow it?", "y\r")
    user.answer("3 model calls", "n\r")
    user.expect_exact("awaiting_approval")
    assert Path("refunds.txt").read_text() == "1;2;2;"


def test_an_mcp_servers_question_borrows_the_input_line(chat, server):
    script = Path(__file__).parents[2] / "mcp" / "tests" / "desk_server.py"
    config = {"desk": {"command": sys.executable, "args": [str(script)]}}
    Path("mcp.json").write_text(json.dumps(config))
    server.add(chat_reply(call("desk_book")), chat_reply("Booked."))
    user = chat("--mcp", "mcp.json")
    user.answer("you>", "Book\r")
    # Only the characters that differ from "steer>" are drawn, so "Guests:" may come in parts.
    for prompt, typed in [("[y/N]", "y\r"), ("sts:", "4\r"), ("[blue]:", "2\r")]:
        user.answer(prompt, typed)
    user.expect_exact("Booked.")
    assert sent(server, 1)[-1] == "accept guests=4 room='red'"
