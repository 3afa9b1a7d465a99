"""Calls that wait: those that a hook paused, sub-agents' and external tools'."""

import shlex
from pathlib import Path

import pytest
from agentloop_openai.testing import chat_reply
from agentloop_sqlite import SQLiteStore
from scenes import add

from agentloop import Agent, ApprovalRequired, Ask, hookimpl
from agentloop.testing import FakeClient, call

TEAM = """
import os
import tools
from agentloop import Agent, tool

clerk = Agent.from_env(os.environ, [tools.refund], name="clerk").as_tool("Does refunds.")

@tool(external=True)
def locate() -> str: ...
"""


@pytest.fixture
def paused(agentloop, server):
    """The id of a sub-agent's refund, which waits for approval."""
    Path("team.py").write_text(TEAM)
    refund = call("refund", order="7")
    server.add(chat_reply(call("clerk", task="Refund")), chat_reply(refund))
    server.default = chat_reply("Done.")
    done = agentloop("run", "-t", "team.py", "--json", "Go")
    [waiting] = done.json["waiting"]
    assert (waiting["id"], waiting["waits_for"], waiting["within"]) == (
        refund.id,
        "approval",
        ["clerk"],
    )
    assert 'clerk > refund(order="7")' in done.err
    return refund.id


def test_a_pause_holds_without_the_hook_that_asked(agentloop):
    class Careful:
        @hookimpl
        def before_tool(self):
            return Ask()

    client = FakeClient(call("add", a=1, b=2))
    with SQLiteStore("app.db") as store, pytest.raises(ApprovalRequired):
        Agent([add], client=client, store=store, hooks=[Careful()]).run("Go")
    done = agentloop("resume", "last", "--store", "app.db", "-t", "tools.py")
    assert (done.code, "> add" in done.err) == (7, False)


def test_a_decision_reaches_a_sub_agents_call(agentloop, paused):
    assert agentloop("resume", "last").code == 7
    assert agentloop("resume", "last", "--approve", paused).out == "Done.\n"
    assert Path("refunds.txt").read_text() == "7;"


def test_an_edit_is_checked_before_it_runs(agentloop, paused):
    for text, words in [("{", "not valid JSON"), ("[]", "must look like"), ("{}", "order")]:
        done = agentloop("resume", "last", "--edit", paused, text)
        assert (done.code, words in done.err) == (2, True)
    assert "only one" in agentloop("resume", "last", "--approve", paused, "--deny", paused).err
    assert agentloop("resume", "last", "--edit", paused, '{"order": "8"}').code == 0
    assert Path("refunds.txt").read_text() == "8;"


def test_the_printed_command_gives_an_external_result(agentloop, server):
    Path("team.py").write_text(TEAM)
    server.add(chat_reply(call("locate")), chat_reply("Berlin it is."))
    done = agentloop("run", "-t", "team.py", "Where am I?")
    assert (done.code, "Waiting for a result" in done.err) == (7, True)
    *command, _ = shlex.split(done.err.rpartition(": agentloop ")[2])
    assert agentloop(*command, "Berlin").out == "Berlin it is.\n"
    assert server.requests[1].json["messages"][-1]["content"] == "Berlin"
