"""Questions, instructions, resources, prompts, changing lists and optional servers."""

import asyncio
import json
import sys
import time
from pathlib import Path

import pytest
from agentloop_mcp import MCPServers, Question, RequestFailed, TextForm, calls, connection

from agentloop import Agent, ApprovalRequired, tool
from agentloop.errors import ConfigurationError
from agentloop.events import ToolProgress
from agentloop.testing import FakeClient, call

SCRIPT = str(Path(__file__).with_name("desk_server.py"))
DESK = {"desk": {"command": sys.executable, "args": [SCRIPT], "resourceTools": True}}
answers = []


@pytest.fixture(scope="module")
def desk():
    with MCPServers(DESK, on_question=lambda question: answers.pop()(question)) as servers:
        yield servers


def names(tools):
    return [each.name for each in tools]


def eventually(condition):
    give_up = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (lambda question: {"guests": len(question.fields)}, "accept guests=2 room='blue'"),
        (
            lambda question: asyncio.sleep(0, {"guests": 1, "room": "red"}),
            "accept guests=1 room='red'",
        ),
        (lambda question: False, "decline"),
        (lambda question: None, "cancel"),
        (lambda question: "no", "cancel"),
        (lambda question: 1 / 0, "cancel"),
    ],
)
def test_a_question_gets_the_users_answer(desk, use, answer, expected):
    answers.append(answer)
    assert use(desk.tools, "desk_book").content == expected


def test_an_async_answer_runs_on_the_loop_that_opened_the_servers():
    async def main():
        loop = asyncio.get_running_loop()

        async def answer(question):
            return {"guests": 3} if asyncio.get_running_loop() is loop else None

        async with MCPServers(DESK, on_question=answer) as servers:
            agent = Agent(servers.tools, client=FakeClient(call("desk_book"), "Done"))
            result = await agent.arun_result("Go")
            assert await servers.server("desk").aread("desk://hours") == ["Nine to five"]
        return result.transcript.messages[2].tool_results[0].content

    assert asyncio.run(main()).startswith("accept guests=3")


FORM = {
    "properties": {
        "n": {"type": "integer", "maximum": 9},
        "hot": {"type": "boolean", "default": True},
        "tea": {"type": "string", "oneOf": [{"const": "g", "title": "Green"}]},
        "extras": {"type": "array", "items": {"enum": ["milk", "lemon"]}},
        "note": {"type": "string"},
    },
    "required": ["n"],
}


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        (
            ["y", "", "x", "10", "2", "n", "Green", "2, milk", ""],
            {"n": 2, "hot": False, "tea": "g", "extras": ["lemon", "milk"]},
        ),
        (["y", "1", "", "", "", "7"], {"n": 1, "hot": True, "note": "7"}),
        ([""], False),
        (["y", "1"], None),
    ],
)
def test_a_text_form_asks_until_each_value_fits(typed, expected):
    async def ask(prompt):
        if not typed:
            raise EOFError
        return typed.pop(0)

    form = TextForm((said := []).append, ask)
    assert asyncio.run(form(Question("shop", "Which tea?", FORM))) == expected
    assert said[0] == "The MCP server shop asks: Which tea?"


def test_instructions_name_their_server(desk):
    assert desk.instructions.splitlines() == [
        "The MCP server desk gives these instructions for its tools:",
        "Book before noon.",
    ]


def test_a_program_reads_resources_and_prompts(desk):
    server = desk.server("desk")
    assert names(server.resources()) == ["hours", "plan", "pin"]
    assert server.read("desk://pins/front") == ["1234"]
    assert [part.media_type for part in server.read("desk://plan")] == ["image/png"]
    assert names(server.prompts()) == ["greet"]
    client = FakeClient("Hello")
    Agent(client=client).converse(server.prompt("greet", {"name": "Ada"}))
    [message] = client.requests[0].messages
    assert [part.text for part in message.content] == ["Greet Ada.", "Be brief."]
    with pytest.raises(RequestFailed, match="desk answered"):
        server.read("desk://nothing")
    with pytest.raises(ConfigurationError, match="They are: desk"):
        desk.server("dsek")


@pytest.mark.parametrize(
    ("entry", "options"), [({}, {"timeout_seconds": 0.01}), ({"tool_timeout_sec": 0.01}, {})]
)
def test_a_read_that_times_out_raises_request_failed(plain, entry, options):
    config = {"s": plain(["t"], ignored="resources/read") | entry}
    with MCPServers(config, **options) as servers, pytest.raises(RequestFailed, match="in time"):
        servers.server("s").read("s://slow")


def test_the_model_reads_only_the_resources_that_are_for_it(desk, use):
    assert [r["name"] for r in json.loads(use(desk.tools, "desk_list_resources").content)] == [
        "hours",
        "plan",
    ]
    assert use(desk.tools, "desk_read_resource", uri="desk://hours").content == "Nine to five"
    assert "user only" in use(desk.tools, "desk_read_resource", uri="desk://pins/a").content


def test_a_list_that_a_call_changed_is_offered_and_guarded_in_the_next_turn(mode, monkeypatch):
    monkeypatch.setattr(calls, "MAX_REFRESH_SECONDS", 60)  # however slow this machine is
    client = FakeClient(call("desk_unlock"), call("desk_wipe"))
    with MCPServers(DESK, needs_approval=["[bw]*"]) as servers, pytest.raises(ApprovalRequired):
        mode.run(Agent([servers], client=client))
    first, second = (set(names(request.tools)) for request in client.requests)
    assert (first - second, second - first) == ({"desk_unlock"}, {"desk_wipe"})


def progress_of(tools, wanted):
    with Agent(tools, client=FakeClient(wanted, "Done")).stream("Go") as stream:
        return [event.data for event in stream if isinstance(event, ToolProgress)]


def test_progress_is_passed_on(desk):
    expected = {"progress": 1, "total": 2, "message": "Halfway"}
    assert progress_of(desk.tools, call("desk_count")) == [expected]


def test_content_for_the_user_goes_to_the_stream(plain):
    block = {"type": "text", "text": "Pin 1234", "annotations": {"audience": ["user"]}}
    with MCPServers({"s": plain(["t"])}) as servers:
        wanted = call("s_t", result={"content": [block]})
        assert progress_of(servers.tools, wanted) == [{"content": [block]}]


def test_an_older_server_tells_of_a_change_by_itself(plain, use):
    with MCPServers({"s": plain(["t"])}) as servers:
        use(servers.tools, "s_t", add="new")
        eventually(lambda: names(servers.tools) == ["s_t", "s_new"])


def test_an_optional_server_may_be_slow_or_down(plain, caplog):
    config = {"slow": plain(silent=True), "down": {"command": "no-such-program", "optional": True}}
    config["up"] = plain(["t"])
    options = {"optional": ["slow"], "optional_wait_seconds": 0.1, "needs_approval": ["slow_*"]}
    with MCPServers(config, **options) as servers:
        assert names(servers.tools) == ["up_t"]
        eventually(lambda: "cannot be run" in servers.unavailable["down"])
        assert servers.unavailable["slow"] == "it is still starting."
    assert "without the optional MCP server 'slow'" in caplog.text


def waiting(servers):
    return [each.name for each in servers.current_tools() if each.needs_approval]


@pytest.mark.parametrize(
    ("guards", "expected"),
    [
        ({"needs_approval": ["s_delete"]}, ["s_delete"]),
        ({"needs_approval": ["s_delte"]}, ["s_delete", "s_read"]),
        ({"exclude": ["s_delete"]}, []),
        ({"exclude": ["s_delte"]}, ["s_delete", "s_read"]),
    ],
)
def test_an_optional_server_joins_later_under_its_guards(
    plain, tmp_path, monkeypatch, guards, expected
):
    monkeypatch.setattr(connection, "RETRY_SECONDS", 0)
    config = {"s": plain(["delete", "read"]) | {"cwd": tmp_path / "later"}}
    with MCPServers(config, optional=True, **guards) as servers:
        assert servers.current_tools() == []
        (tmp_path / "later").mkdir()
        eventually(servers.current_tools)
        assert waiting(servers) == expected


DOWN = {"command": "no-such-program", "optional": True}


@pytest.mark.parametrize(
    ("guard", "expected"), [("comit", ["git_commit"]), ("crm_*", []), ("crm*", [])]
)
def test_a_guard_that_matches_nothing_yet_holds_what_it_could_mean(plain, caplog, guard, expected):
    with MCPServers({"git": plain(["commit"]), "crm": DOWN}, needs_approval=[guard]) as servers:
        assert waiting(servers) == expected
    assert f"{guard!r}, which matches no tool yet" in caplog.text


def test_a_server_that_is_down_does_not_excuse_a_pattern_for_another(plain):
    servers = MCPServers({"git": plain(["commit"]), "crm": DOWN}, needs_approval=["git_comit"])
    with pytest.raises(ConfigurationError, match="matches no tool"), servers:
        pass


@pytest.mark.parametrize(("expected", "is_held"), [([], True), (["desk_wipe"], False)])
def test_a_guard_may_name_a_tool_that_appears_later(expected, is_held):
    with MCPServers(DESK, needs_approval=["desk_wipe"], expected=expected) as servers:
        assert waiting(servers) == (names(servers.tools) if is_held else [])
        unlock = next(each for each in servers.tools if each.name == "desk_unlock")
        client = FakeClient(call("desk_unlock"), "Done")
        Agent([tool(unlock, needs_approval=False)], client=client).run("Go")
        eventually(lambda: waiting(servers) == ["desk_wipe"])
