"""Names, filters, approval and results."""

import pytest
from agentloop_mcp import MCPServers, ServerUnavailable

from agentloop import Agent, ApprovalRequired
from agentloop.errors import ConfigurationError
from agentloop.testing import FakeClient, call

HINTED = [
    {"name": "read", "annotations": {"readOnlyHint": True}},
    {"name": "put", "annotations": {"idempotentHint": True, "destructiveHint": False}},
    "delete",
]


def names(config, having="name", **options):
    with MCPServers(config, **options) as servers:
        return [tool.name for tool in servers.tools if getattr(tool, having)]


def test_every_page_of_every_server_is_offered(plain):
    config = {"a": plain(["x"], [], ["y", "z"]), "b": plain(["x"]), "toolless": plain()}
    assert names(config) == ["a_x", "a_y", "a_z", "b_x"]


def test_pages_that_go_round_are_an_error(plain):
    with pytest.raises(ServerUnavailable, match="never ends"):
        names({"a": plain(["x"], ["y"], endless=True)})


def test_illegal_long_and_clashing_names_each_reach_their_own_tool(plain, use):
    own = ["a.b", "a/b", "a_b", "größe", "x" * 70 + "1", "x" * 70 + "2"]
    with MCPServers({"my files": plain(own), "my": plain(["files_a_b"])}) as servers:
        offered = [tool.name for tool in servers.tools]
        reached = [use(servers.tools, name).content for name in offered]
    assert reached == [f"{name} {{}}" for name in [*own, "files_a_b"]]
    assert offered[3] == "my_files_gr__e"
    assert names({"my files": plain(own[::-1])}) == offered[5::-1]


def test_a_pattern_still_guards_a_tool_whose_name_clashes(plain):
    config = {"a": plain(["b.c", "b/c"])}
    assert len(names(config, "needs_approval", needs_approval=["a_b_c"])) == 2


@pytest.mark.parametrize(
    ("options", "entry", "expected"),
    [
        ({"include": ["read", "s_p*"]}, {}, ["s_read", "s_put"]),
        ({"include": ["s_*"], "exclude": "delete"}, {}, ["s_read", "s_put"]),
        ({"include": []}, {}, []),
        ({}, {"disabledTools": ["delete"]}, ["s_read", "s_put"]),
        ({"include": ["delete", "put"]}, {"includeTools": ["put"]}, ["s_put"]),
    ],
)
def test_filters(plain, options, entry, expected):
    assert names({"s": plain(HINTED) | entry}, **options) == expected


@pytest.mark.parametrize("keyword", ["include", "exclude", "needs_approval", "idempotent", "defer"])
def test_a_pattern_that_matches_nothing_is_an_error(plain, keyword):
    with pytest.raises(ConfigurationError, match=rf"{keyword} has 'delte'.*s_delete"):
        names({"s": plain(HINTED)}, **{keyword: ["delte"]})


@pytest.mark.parametrize(
    ("flag", "options", "expected"),
    [
        ("needs_approval", {"needs_approval": True}, ["s_read", "s_put", "s_delete"]),
        ("needs_approval", {"needs_approval": True, "trust_hints": True}, ["s_put", "s_delete"]),
        ("needs_approval", {"needs_approval": ["read"], "trust_hints": True}, ["s_read"]),
        ("defer", {}, []),
        ("defer", {"defer": ["delete"]}, ["s_delete"]),
        ("idempotent", {}, []),
        ("idempotent", {"idempotent": ["delete"]}, ["s_delete"]),
        ("idempotent", {"trust_hints": True}, ["s_read", "s_put"]),
        ("timeout_seconds", {"timeout_seconds": 5, "include": "put"}, ["s_put"]),
    ],
)
def test_hints_count_only_when_trusted(plain, flag, options, expected):
    assert names({"s": plain(HINTED) | {"autoApprove": ["delete"]}}, flag, **options) == expected


def test_an_approval_is_resumed_on_a_new_connection(plain):
    config, asked = {"s": plain(HINTED)}, call("s_delete", id=1)
    with MCPServers(config, needs_approval=True) as s, pytest.raises(ApprovalRequired) as paused:
        Agent(s.tools, client=FakeClient(asked)).run("Go")
    with MCPServers(config, needs_approval=True) as s:
        agent = Agent(s.tools, client=FakeClient("Done"))
        transcript = agent.converse(paused.value.transcript, decisions={asked.id: True})
    assert transcript.messages[2].tool_results[0].content == "delete {'id': 1}"


def test_arguments_are_checked_and_may_have_any_name(plain, use):
    schema = {"type": "object", "required": ["deps", "self", "a-b"]}
    with MCPServers({"s": plain([{"name": "t", "inputSchema": schema}])}) as servers:
        assert "Invalid arguments" in use(servers.tools, "s_t").content
        arguments = {"deps": 1, "self": 2, "a-b": None}
        assert use(servers.tools, "s_t", **arguments).content == f"t {arguments}"


def text(value):
    return {"type": "text", "text": value}


def resource(**fields):
    return {"type": "resource", "resource": {"uri": "file:///a", **fields}}


IMAGE = {"type": "image", "data": "AAAA", "mimeType": "image/png"}
UNSHOWN = "[The result holds data of the type {}, which cannot be shown.]"


@pytest.mark.parametrize(
    ("content", "structured", "expected", "media"),
    [
        ([], None, "", []),
        ([], {"é": []}, '{"é": []}', []),
        ([text("Found 1.")], {"ids": [7]}, 'Found 1.\n{"ids": [7]}', []),
        ([text('{"a":1,"b":2}')], {"b": 2, "a": 1}, '{"a":1,"b":2}', []),
        ([text("1"), text("2")], {"result": [1, 2]}, "1\n2", []),
        ([text("a\u2028b")], {"content": "a\u2028b"}, "a\u2028b", []),
        ([text("See"), IMAGE], None, "See", ["image"]),
        ([IMAGE], {"content": [IMAGE]}, "", ["image"]),
        ([IMAGE | {"mimeType": "image/svg+xml"}], None, UNSHOWN.format("image/svg+xml"), []),
        ([IMAGE | {"type": "audio", "mimeType": "audio/wav"}], None, "", ["audio"]),
        (
            [resource(blob="AAAA", mimeType="application/zip")],
            None,
            UNSHOWN.format("application/zip"),
            [],
        ),
        ([resource(text="Hi")], None, "Hi", []),
        ([resource(blob="AAAA", mimeType="application/pdf")], None, "", ["document"]),
        ([{"type": "resource_link", "name": "a", "uri": "file:///a"}], None, "[a](file:///a)", []),
    ],
)
def test_results(plain, use, content, structured, expected, media):
    sent = {"content": content} | ({"structuredContent": structured} if structured else {})
    with MCPServers({"s": plain(["t"])}) as servers:
        result = use(servers.tools, "s_t", result=sent)
    assert not result.is_error
    assert (result.content, [part.type for part in result.media]) == (expected, media)


def test_a_protocol_error_is_shown_to_the_model(plain, use):
    with MCPServers({"s": plain(["t"])}) as servers:
        result = use(servers.tools, "s_t", error={"code": -32602, "message": "No such order"})
    assert (result.is_error, result.content) == (True, "The MCP server s answered: No such order")
