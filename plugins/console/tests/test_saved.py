"""`runs`, `show`, `resume` and `delete`."""

import os
import shlex
import stat
from pathlib import Path

import pytest
from agentloop_openai.testing import chat_reply
from agentloop_sqlite import SQLiteStore

from agentloop import Agent, tool
from agentloop.errors import ApprovalRequired
from agentloop.testing import FakeClient, Reply, call

OTHER = """
from agentloop.testing import FakeClient
def other(settings):
    return FakeClient(lambda r: f"{r.system} {[t.name for t in r.tools]} {len(r.messages)}")
"""


@pytest.fixture
def paused(agentloop, server):
    """The ids of two refunds that wait for approval."""
    calls = call("refund", order="7"), call("refund", order="8")
    server.add(chat_reply(*calls))
    server.default = chat_reply("Done.")
    done = agentloop("run", "-t", "tools.py", "-s", "Be kind.", "--json", "Refund both")
    assert [each["id"] for each in done.json["waiting"]] == [each.id for each in calls]
    return [each.id for each in calls]


def test_each_decision_reaches_its_call_in_the_first_folder(agentloop, paused, monkeypatch):
    refunds = Path("refunds.txt").absolute()
    monkeypatch.chdir("..")
    done = agentloop("resume", "last", "--approve", paused[1], "--deny", paused[0])
    assert (done.code, done.out, refunds.read_text()) == (0, "Done.\n", "8;")
    assert agentloop("resume", "last", "--approve", paused[1]).code == 2
    assert refunds.read_text() == "8;"


def test_resuming_approves_nothing_and_prints_a_command_that_does(agentloop, paused):
    done = agentloop("resume", "last", stdin=b"y\ny\n")
    assert (done.code, Path("refunds.txt").exists()) == (7, False)
    assert agentloop(*shlex.split(done.err.rpartition(": agentloop ")[2])).code == 0
    assert sorted(Path("refunds.txt").read_text().split(";")) == ["", "7", "8"]


def test_another_provider_gets_the_history_tools_and_system_prompt(agentloop, paused, install):
    install("other_provider", OTHER, providers="other")
    done = agentloop("resume", "last", "-m", "other", "Never mind")
    assert done.out == "Be kind. ['add', 'refund'] 4\n"
    assert agentloop("resume", "last", "-s", "Be curt.", "And?").out.startswith("Be curt. ['add'")
    assert agentloop("resume", "last", "--fresh", "-m", "other", "And?").out == "None [] 8\n"


def test_a_changed_tools_file_runs_only_when_named_again(agentloop, paused):
    Path("tools.py").write_text(Path("tools.py").read_text() + "\nopen('ran', 'w').close()")
    approvals = [f"--approve={each}" for each in paused]
    done = agentloop("resume", "last", *approvals)
    assert (done.code, Path("ran").exists()) == (2, False)
    assert "tools.py has changed" in done.err
    assert agentloop("resume", "last", *approvals, "-t", "tools.py").code == 0


def test_a_guard_and_a_schema_hold_when_resumed(agentloop, server):
    Path("s.json").write_text('{"type": "object", "required": ["n"]}')
    adding = call("add", a=1, b=1)
    server.add(Reply("", 400), chat_reply(adding), chat_reply('{"n":2}'), chat_reply("Words"))
    assert agentloop("run", "-t", "tools.py", "--ask", "add", "--schema", "s.json", "Go").code == 6
    assert agentloop("resume", "last", "--ask", "refund").code == 7
    assert agentloop("resume", "last", "--approve", adding.id).out == '{\n  "n": 2\n}\n'
    assert agentloop("resume", "last", "Explain").out == "Words\n"


def test_a_programs_waiting_call_is_not_lost_for_want_of_its_tool(agentloop, server):
    waiting = call("refund", order="9")
    refund = tool(lambda order: None, name="refund", needs_approval=True)
    with SQLiteStore("app.db") as store, pytest.raises(ApprovalRequired):
        Agent([refund], client=FakeClient(waiting), store=store).run("Go", conversation_id="job-1")
    command = "resume", "job-1", "--store", "app.db", "--approve", waiting.id
    assert "Give it with --tools" in agentloop(*command).err
    server.add(chat_reply("Done."))
    assert agentloop(*command, "-t", "tools.py").code == 0
    assert Path("refunds.txt").read_text() == "9;"


def test_a_transcript_file_goes_on_as_a_new_conversation(agentloop, paused):
    Path("t.json").write_text(saved := agentloop("show", "last", "--json").out)
    assert "(waiting)" in agentloop("show", "t.json").out
    denials = [f"--deny={each}" for each in paused]
    assert agentloop("resume", "t.json", *denials).out == "Done.\n"
    assert agentloop("resume", "t.json", "--no-save", "Forget it").out == "Done.\n"
    assert Path("t.json").read_text() == saved
    statuses = [each["status"] for each in agentloop("runs", "--json").json]
    assert statuses == ["completed", "awaiting_approval"]


def test_runs_lists_what_show_prints(agentloop, paused):
    agentloop("run", "Second")
    heading, newest, oldest = agentloop("runs").out.splitlines()
    assert heading.split() == ["ID", "UPDATED", "STATUS", "MODEL", "TOKENS", "COST", "PROMPT"]
    assert newest.split()[3:] == ["completed", "compatible:scripted", "15", "-", "Second"]
    shown = agentloop("show", oldest.split()[0]).out
    assert shown.startswith(
        f'user\n  Refund both\n\ncall {paused[0]} (waiting)\n  refund(order="7")'
    )
    assert len(agentloop("runs", "--status", "awaiting_approval", "--json").json) == 1


def test_an_unknown_or_ambiguous_id_is_refused(agentloop):
    with SQLiteStore("app.db") as store:
        for name in ("job-1", "job-10"):
            Agent(client=FakeClient(name), store=store).run("Go", conversation_id=name)
    assert "Several ids" in agentloop("show", "job", "--store", "app.db").err
    assert "  job-1\n" in agentloop("show", "job-1", "--store", "app.db").out
    assert "see agentloop runs" in agentloop("delete", "", "--store", "app.db").err
    assert (agentloop("runs", "--store", "typo.db").code, Path("typo.db").exists()) == (2, False)


def test_saved_files_are_private_and_delete_leaves_no_trace(agentloop, paused, home):
    assert stat.S_IMODE(os.stat(home).st_mode) == 0o700
    assert stat.S_IMODE(os.stat(home / "setups").st_mode) == 0o700
    assert agentloop("delete", "last").code == 0
    assert agentloop("runs", "--json").json == []
    left = b"".join(file.read_bytes() for file in home.rglob("*.*"))
    assert b"Refund both" not in left
    assert b"Be kind" not in left
