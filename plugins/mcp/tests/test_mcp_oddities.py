"""Tools and results as real servers write them, and what they mark as not for the model."""

from agentloop_mcp import MCPServers

INTEGER = {"type": "integer"}


def with_a(schema, **root):
    return {"inputSchema": {"type": "object", "properties": {"n": INTEGER, "a": schema}, **root}}


# Each has an integer n, which must still be converted and checked.
ODD = {
    "untyped_root": {"inputSchema": {"anyOf": [{"type": "object", "properties": {"n": INTEGER}}]}},
    "root_reference": {
        "inputSchema": {"$ref": "#/$defs/A", "$defs": {"A": with_a({})["inputSchema"]}}
    },
    "schema_as_text": {"inputSchema": '{"properties": {"n": {"type": "integer"}}}'},
    "go_nulls": with_a({"properties": None, "enum": None, "items": None}, required=None),
    "go_any": with_a(True),
    "php_maps": with_a({"type": "object", "properties": []}),
    "type_names": {"inputSchema": {"properties": {"n": {"type": "INT"}, "a": {"type": "any"}}}},
    "bare_type": {"inputSchema": {"properties": {"n": "integer"}}},
    "draft_3": with_a({"type": "string", "required": False, "minLength": "1", "description": 5}),
    "mixed_drafts": with_a({"items": [{"exclusiveMinimum": True}, {"exclusiveMinimum": 0}]}),
    "patterns": with_a({"pattern": r"(?<=\p{L}+)x", "patternProperties": {r"\p{L}": {}}}),
    "lost_references": with_a(
        {"anyOf": [{"$ref": "#/$defs/no"}, {"$ref": "http://127.0.0.1:9/a"}]}
    ),
    "odd_fields": with_a({}) | {"outputSchema": {"type": "array"}, "icons": 5, "description": []},
    "odd_hints": with_a({}) | {"annotations": {"readOnlyHint": "maybe"}, "_meta": []},
}


def test_no_odd_tool_is_lost_or_costs_the_others(plain, use):
    listed = [{"name": name, **fields} for name, fields in ODD.items()]
    listed += [{"description": "Nameless"}, {"name": "bare", "inputSchema": None}]
    with MCPServers({"s": plain(listed)}) as servers:
        assert use(servers.tools, "s_bare").content == "bare {}"
        for name in ODD:
            assert use(servers.tools, f"s_{name}", n="50").content == f"{name} {{'n': 50}}"
            assert "Invalid arguments" in use(servers.tools, f"s_{name}", n="fifty").content


def test_a_mended_schema_keeps_what_its_author_meant(plain):
    listed = {"name": "t", **with_a({"type": "text", "required": True, "pattern": "("})}
    with MCPServers({"s": plain([listed])}) as servers:
        schema = servers.tools[0].schema.parameters
    assert schema["required"] == ["a"]
    assert schema["properties"]["a"] == {
        "type": "string",
        "description": "It must match the pattern (",
    }


def test_tools_for_the_app_alone_are_not_offered(plain):
    marks = {
        "app": {"ui": {"visibility": ["app"]}},
        "flat": {"ui/visibility": ["app"]},
        "private": {"openai/visibility": "private"},
        "both": {"ui": {"visibility": ["model", "app"]}},
        "unmarked": {"ui": {"resourceUri": "ui://page"}},
    }
    listed = [{"name": name, "_meta": meta} for name, meta in marks.items()]
    with MCPServers({"s": plain(listed)}) as servers:
        assert [each.name for each in servers.tools] == ["s_both", "s_unmarked"]


def text(value, *audience, **annotations):
    return {"type": "text", "text": value, "annotations": {"audience": audience, **annotations}}


def resource(uri, **fields):
    return {"type": "resource", "resource": {"uri": uri, **fields}}


PRIVATE = "[The server sent a result, but none of it is meant for the model.]"
RESULTS = [
    ({"content": None}, ""),
    ({"content": "Plain"}, "Plain"),
    ({"toolResult": {"a": 1}}, '{"a": 1}'),
    ({"content": [{"type": "text"}, text({"a": 1})], "isError": None}, '\n{"a": 1}'),
    ({"content": [{"type": "json", "json": 1}, text("Rest")]}, '{"type": "json", "json": 1}\nRest'),
    ({"content": [], "structuredContent": [1]}, '{"result": [1]}'),
    ({"content": [resource("f:a", blob="YSxi", mimeType="text/csv; charset=utf-8")]}, "a,b"),
    (
        {"content": [text("A", "user", priority=7), text("B", "user", "assistant"), text("C")]},
        "B\nC",
    ),
    ({"content": [text("Pin", "user")], "structuredContent": {"result": "Pin"}}, PRIVATE),
    ({"content": [text("Pin", "user")], "isError": True}, PRIVATE),
    (
        {"content": [text("Shown"), resource("ui://page", text="<html>")], "_meta": {"a": 1}},
        "Shown",
    ),
]


def test_odd_results_get_through_and_private_ones_do_not(plain, use):
    with MCPServers({"s": plain(["t"])}) as servers:
        got = [use(servers.tools, "s_t", result=sent).content for sent, _ in RESULTS]
    assert got == [expected for _, expected in RESULTS]
