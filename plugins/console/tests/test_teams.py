"""Sub-agents and handoffs, as `run`, `runs`, `show` and `report` present and count them."""

import sys
from pathlib import Path

import pytest
from agentloop_sqlite import SQLiteStore

from agentloop import Agent, hookimpl
from agentloop.testing import FakeClient, call

TEAM = """
from agentloop import Agent, current_call
from agentloop.testing import FakeClient, call

def search(topic: str) -> str:
    current_call().emit({"found": 3})
    return "\\n".join(f"private {number}" for number in range(30))

client = FakeClient(call("search", topic="private"), "private", "private", model="small")
scout = Agent([search], client=client, name="scout").as_tool("Searches.")
client = FakeClient(call("scout", task="private"), "Paid.", model="big")
billing = Agent([scout], client=client, name="billing")
client = FakeClient(call("scout", task="private"), call("billing"))
desk = Agent([scout, billing.as_handoff("Bills.")], client=client, name="desk")
"""
TREE = """\
desk  fake:fake-model, fake:big, 4 model calls, 60 tokens
├─ scout  fake:small, 2 model calls, 30 tokens
└─ handed to billing
   └─ scout  fake:small, 1 model call, 15 tokens
"""


@pytest.fixture
def done(agentloop):
    Path("desk_team.py").write_text(TEAM)
    yield agentloop("run", "--agent", "desk_team:desk", "Go")
    del sys.modules["desk_team"]


def test_run_shows_progress_sub_agents_and_who_answered(done):
    assert done.out == "Paid.\n"
    for words in [
        '\n  [scout] > search(topic="private")\n',
        "\n  [scout] | search: {'found': 3}\n",
        "\nHanded to billing.\n",
        "completed on fake:big: 4 model calls",
        "45 by sub-agents",
    ]:
        assert words in done.err


def test_show_nests_sub_agents_draws_the_tree_and_folds(agentloop, done):
    shown = agentloop("show", "last").out
    assert TREE in shown
    assert "\n│ task\n│   private\n" in shown
    assert "\nassistant (billing)\n  Paid.\n" in shown
    assert "│   private 9\n│ ... 220 more characters" in shown
    assert "private 29" not in shown
    assert "private 29" in agentloop("show", "last", "--full").out


def test_runs_and_report_count_each_model_and_keep_content_out(agentloop, done):
    assert agentloop("runs", "--json").json[0]["tokens"] == 105
    page = agentloop("report", "-o", "-").out
    for words in [">105<", "<td>fake:small</td><td>30</td>", "<td>fake:big</td><td>20</td>"]:
        assert words in page
    assert "└─ </span><b>handed to billing</b>" in page
    assert "private" not in page
    assert "private 29" in agentloop("report", "--content", "-o", "-").out


def test_a_sub_agent_with_its_own_conversation_is_counted_once(agentloop):
    with SQLiteStore("app.db") as store:

        def ask() -> str:
            return Agent(client=FakeClient("Yes."), store=store).run("Go", conversation_id="child")

        Agent([ask], client=FakeClient(call("ask"), "Done."), store=store).run("Go")
    page = agentloop("report", "--store", "app.db", "-o", "-").out
    for name, figure in [("Runs", 2), ("Tokens", 45), ("Model calls", 3)]:
        assert f'{name}</dt><dd class="figure">{figure}<' in page


def test_the_tree_has_the_runs_that_hooks_started(agentloop):
    class Judge:
        @hookimpl
        def before_tool(self):
            Agent(client=FakeClient("Fine.", model="judge")).run("Is it safe?")

    scout = Agent(client=FakeClient("Found.", model="small"), name="scout").as_tool("Searches.")
    with SQLiteStore("app.db") as store:
        client = FakeClient(call("scout", task="Look."), "Done.")
        Agent([scout], client=client, hooks=[Judge()], store=store).run("Go")
    assert (
        "├─ scout  fake:small, 1 model call, 15 tokens\n"
        "└─ other sub-agents  fake:judge, 1 model call, 15 tokens\n"
    ) in agentloop("show", "last", "--store", "app.db").out
