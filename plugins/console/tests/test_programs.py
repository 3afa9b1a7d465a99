"""`--agent` and `--store`: a program's own agent, and its own store."""

import os
import sys
from pathlib import Path

import pytest
from agentloop_openai.testing import chat_reply

from agentloop.testing import call

APP = """
import os
from contextlib import contextmanager
from agentloop import Agent, SpendLimit, hookimpl

class Privacy:
    @hookimpl
    def after_tool(self, result):
        return result.model_copy(update={"content": result.content.replace("secret", "#")})

def refund(order: str, deps) -> str:
    return f"{deps} refunded secret {order}"

def make():
    clerk = Agent.from_env(os.environ, [refund], name="clerk", deps="Ann")
    tools = [clerk.as_handoff("Refunds.")]
    system, limit = (lambda deps: f"Help {deps}."), SpendLimit(tokens=40)
    return Agent.from_env(
        os.environ, tools, name="desk", deps="Bo", hooks=[Privacy()], system=system,
        spend_limit=limit,
    )

agent = make()

class Source:
    def current_tools(self):
        return [refund]

@contextmanager
def managed():
    print("opened")
    yield make()
    print("closed")

def sourced():
    return Agent.from_env(os.environ, [Source()], deps="Ann")
"""
VAULT = """
import os
from agentloop_sqlite import SQLiteStore
def vault(url):
    store = SQLiteStore(os.environ["HOME"] + "/vault.db")
    store.location = "vault://db/agents"
    return store
"""


@pytest.fixture(autouse=True)
def app(home):
    Path("shop_app.py").write_text(APP)
    yield
    sys.modules.pop("shop_app", None)


@pytest.mark.parametrize("name", ["shop_app:agent", "shop_app:make", "./shop_app.py:agent"])
def test_an_agent_keeps_its_deps_hooks_and_handoffs_when_resumed(
    agentloop, server, monkeypatch, name
):
    refund = call("refund", order="7")
    server.add(chat_reply(call("clerk")), chat_reply(refund), chat_reply("Done."))
    assert agentloop("run", "--agent", name, "--ask", "refund", "Go").code == 7
    monkeypatch.chdir("..")
    del sys.modules["shop_app"]
    assert agentloop("resume", "last", "--approve", refund.id).out == "Done.\n"
    assert server.requests[0].json["messages"][0]["content"] == "Help Bo."
    assert server.requests[2].json["messages"][-1]["content"] == "Ann refunded # 7"


def test_a_context_manager_stays_open_for_the_whole_command(agentloop, server):
    server.default = chat_reply("Yes.")
    for command in ["run", "--agent", "shop_app:managed"], ["resume", "last"]:
        done = agentloop(*command, "Go")
        assert (done.code, done.out) == (0, "Yes.\n")
        words = [line.split()[0] for line in done.err.splitlines()]
        assert words == ["opened", "completed", "closed"]


def test_options_replace_only_what_they_name(agentloop, server):
    server.default = chat_reply(call("unknown"))
    done = agentloop(
        "run", "--agent", "shop_app:agent", "-m", "compatible:big", "-s", "Hush.", "Go"
    )
    assert (done.code, "its limit is 40" in done.err) == (5, True)
    sent = server.requests[0].json
    assert (sent["model"], sent["messages"][0]["content"]) == ("big", "Hush.")


def test_a_changed_module_runs_only_when_named_again(agentloop, server):
    server.default = chat_reply("Yes.")
    agentloop("run", "--agent", "shop_app:agent", "Go")
    Path("shop_app.py").write_text(APP + "# changed")
    assert "shop_app.py has changed" in agentloop("resume", "last", "More").err
    assert agentloop("resume", "last", "--agent", "shop_app:agent", "More").code == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["shop_app"], "such as app:agent"),
        (["absent:agent"], "No module named 'absent'"),
        (["shop_app:agnet"], "Its agents are: agent."),
        (["shop_app:os"], "must be an Agent"),
        (["shop_app:refund"], "missing 2 required"),
        (["broken:agent"], "failed to load at line 2: ZeroDivisionError"),
        (["json:agent"], "Another module is named 'json'"),
        (["shop_app:agent", "-t", "tools.py"], "brings its own tools"),
    ],
)
def test_a_bad_reference_is_explained(agentloop, options, words):
    Path("broken.py").write_text("\n1 / 0")
    Path("json.py").write_text("")
    done = agentloop("run", "--agent", *options, "Go")
    assert (done.code, words in done.err) == (2, True)


def test_every_command_takes_a_url_and_none_keeps_its_password(agentloop, server, install, home):
    install("vault_store", VAULT, stores="vault")
    store = "--store", "vault://app:hunter2@db/agents?sslmode=require&%70assword=hunter2"
    refund = call("refund", order="7")
    server.add(chat_reply(refund), chat_reply("Done."))
    runs = [
        agentloop("run", *store, "-t", "tools.py", "Go"),
        agentloop("resume", "last", *store, "--approve", refund.id),
        agentloop("runs", *store),
        agentloop("show", "last", *store),
        agentloop("report", *store, "-o", "-"),
        agentloop("show", "absent", *store),
    ]
    assert b"hunter2" not in b"".join(file.read_bytes() for file in home.rglob("*.*"))
    runs.append(agentloop("delete", "last", *store))
    assert [done.code for done in runs] == [7, 0, 0, 0, 0, 2, 0]
    assert "--store 'vault://app@db/agents?sslmode=require'" in runs[0].err
    assert "hunter2" not in str(runs)


@pytest.mark.parametrize(
    "location",
    [
        "host=db password=hunter2",
        "postgresql:/app:hunter2@db",
        "app:hunter2@db",
        "no://a:hunter2@b",
    ],
)
def test_a_mistyped_url_is_neither_echoed_nor_taken_for_a_file(agentloop, location):
    before = os.listdir()
    for command in ["run", "Go"], ["runs"]:
        done = agentloop(*command, "--store", location)
        assert (done.code, "hunter2" in done.err) == (2, False)
    assert os.listdir() == before


@pytest.mark.parametrize(("pattern", "warns"), [("ref*", False), ("refnud", True)])
def test_ask_sees_the_tools_of_a_source(agentloop, server, pattern, warns):
    server.add(chat_reply("Done."))
    done = agentloop("run", "--agent", "shop_app:sourced", "--ask", pattern, "Go")
    assert ("matches no tool of the agent. They are: refund." in done.err) == warns
    assert ("Warning" in done.err) == warns
