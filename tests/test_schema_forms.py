"""The form of a schema that each target is sent, and the way back for what the model writes."""

import copy
import json

import pytest
from agentloop_anthropic.messages import MessagesCodec
from jsonschema import Draft202012Validator

from agentloop import Settings
from agentloop.provider import ModelRequest, OutputSchema, ToolSchema
from agentloop.transcript import Message
from agentloop.wire import Endpoint, WireClient
from agentloop.wire.schemas import PLAINEST, SchemaRules, StrictRules

TEXT, NUMBER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
USUAL = SchemaRules()
STRICT = SchemaRules(StrictRules(recursion=True))


def having(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def client_for(rules):
    codec = MessagesCodec("other")
    codec.schemas = rules
    return WireClient(codec, Endpoint("p", "http://127.0.0.1"), Settings.from_env({}))


def offering(schema, **fields):
    tool = ToolSchema(name="t", parameters=schema, **fields)
    return ModelRequest(messages=[Message.from_prompt("Go.")], tools=[tool])


def sent(schema, rules=USUAL):
    before = copy.deepcopy(schema)
    form = json.loads(client_for(rules).encode(offering(schema)).body)["tools"][0]["input_schema"]
    Draft202012Validator.check_schema(form)
    assert schema == before
    return form


def read(block, request, rules):
    return client_for(rules).decode({"content": [block], "stop_reason": "end_turn"}, request)


def arguments(given, schema, rules, **fields):
    block = {"type": "tool_use", "id": "c", "name": "t", "input": given}
    response = read(block, offering(schema, **fields), rules)
    assert response.intact_origin().raw[0]["content"] == [block]
    return response.tool_calls[0].arguments


ADD = having(["op", "n"], op={"const": "add"}, n=NUMBER)
SAY = having(["op", "text"], op={"const": "say"}, text=TEXT)
TREE = having(["name"], name=TEXT, children={"type": "array", "items": {"$ref": "#/$defs/T"}})


@pytest.mark.parametrize("rules", [USUAL, PLAINEST])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"oneOf": [ADD, SAY]}, [{"op": "add", "n": 1}, {"op": "say", "text": ""}], {"op": "x"}),
        ({"anyOf": [ADD, NULL]}, [{"op": "add", "n": 1}], {"op": "add"}),
        ({"allOf": [ADD, having(["b"], b=TEXT)]}, [{"op": "add", "n": 1, "b": ""}], {"b": ""}),
        (
            having(a=TEXT, b=TEXT) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
            [{"a": ""}, {"b": ""}],
            {"a": 1},
        ),
        (
            {"$ref": "#/$defs/T", "$defs": {"T": TREE}},
            [{"name": "", "children": [{"name": "", "children": []}]}],
            {"name": "", "children": [1]},
        ),
        (having(a=TEXT, b={"$ref": "#/properties/a"}), [{"b": ""}], {"b": 1}),
        (having(a={"$ref": "#/definitions/A"}) | {"definitions": {"A": TEXT}}, [{}], {"a": 1}),
        (having(a=TEXT) | {"not": {"required": ["b"]}, "type": ["object", "null"]}, [{}], {"a": 1}),
        (having(a={"type": ["string", "null"]}), [{"a": None}, {"a": ""}], {"a": 1}),
    ],
)
def test_a_form_has_a_plain_root_and_takes_what_the_original_does(schema, good, bad, rules):
    form = sent(schema, rules)
    assert form["type"] == "object"
    assert not form.keys() & {"anyOf", "oneOf", "allOf", "$ref", "not", "enum"}
    assert all(map(Draft202012Validator(form).is_valid, good))
    assert not Draft202012Validator(form).is_valid(bad)
    assert rules.references or "$ref" not in json.dumps(form)


def test_the_model_is_told_which_properties_go_together():
    assert '"required": ["op", "text"]' in sent({"oneOf": [ADD, SAY]})["description"]


@pytest.mark.parametrize(
    ("given", "form"),
    [
        ({"type": "array"}, {"type": "array", "items": {}}),
        (
            {"type": "array", "prefixItems": [NUMBER, NUMBER], "maxItems": 2},
            {"type": "array", "items": NUMBER, "maxItems": 2},
        ),
        (
            {"type": "array", "items": [NUMBER, TEXT], "additionalItems": False},
            {
                "type": "array",
                "items": {"anyOf": [NUMBER, TEXT]},
                "maxItems": 2,
                "description": f"JSON Schema: {json.dumps({'prefixItems': [NUMBER, TEXT]})}",
            },
        ),
        ({"minimum": 1, "exclusiveMinimum": True}, {"exclusiveMinimum": 1}),
        ({"maximum": 1, "exclusiveMaximum": False}, {"maximum": 1}),
        ({"type": "STRING", "nullable": True}, {"type": ["string", "null"]}),
        ({"type": "text", "enum": [], "required": None, "description": None}, {}),
        ({"properties": {"b": {"required": True}}}, {"properties": {"b": {}}, "required": ["b"]}),
        ({"dependencies": {"a": ["b"]}}, {"dependentRequired": {"a": ["b"]}}),
        ({"$ref": "#/$defs/Missing"}, {}),
        ({"$ref": "https://example.com/schema"}, {}),
        (True, {}),
        ({"pattern": r"^(?:\+\d+|[a-z]\*+)$"}, {"pattern": r"^(?:\+\d+|[a-z]\*+)$"}),
        ({"pattern": "^(?!x)"}, {"description": 'JSON Schema: {"pattern": "^(?!x)"}'}),
        ({"pattern": r"\p{L}"}, {"description": r'JSON Schema: {"pattern": "\\p{L}"}'}),
        ({"pattern": "*.py"}, {"description": 'JSON Schema: {"pattern": "*.py"}'}),
    ],
)
def test_each_habit_is_rewritten(given, form):
    assert sent(having(a=given))["properties"]["a"] == form


def test_properties_named_like_keywords_are_kept():
    schema = having(id=TEXT, nullable=TEXT, definitions=TEXT, pattern=TEXT, items=TEXT)
    assert sent(schema, PLAINEST) == schema


def test_definitions_that_double_at_each_level_stay_small():
    def twice(n):
        return having(a={"$ref": f"#/$defs/d{n}"}, b={"$ref": f"#/$defs/d{n}"})

    schema = twice(0) | {"$defs": {f"d{n}": twice(n + 1) for n in range(30)}}
    assert len(json.dumps(sent(schema, PLAINEST))) < 100_000


def test_refused_names_are_replaced_and_given_back():
    inner = having(["größe"], **{"größe": NUMBER, "名前": TEXT, "住所": TEXT})
    free = {"type": "object"}
    schema = having(**{"$top": NUMBER, "top": NUMBER, "ids[]": {"items": inner}, "free": free})
    form = sent(schema, PLAINEST)["properties"]
    assert list(form) == ["top_2", "top", "ids", "free"]
    assert list(form["ids"]["items"]["properties"]) == ["groe", "p", "p_2"]
    given = {"top_2": 1, "top": 2, "ids": [{"groe": 3, "p_2": "x"}], "free": {"ids": 4}}
    meant = {"$top": 1, "top": 2, "ids[]": [{"größe": 3, "住所": "x"}], "free": {"ids": 4}}
    assert arguments(given, schema, PLAINEST) == meant


OPTIONAL = having(
    ["must"],
    must=NUMBER,
    limit={**NUMBER, "default": 5},
    note={"anyOf": [TEXT, NULL], "default": "none"},
    rows={
        "type": "array",
        "items": {"anyOf": [having(x=TEXT), having(["x", "y"], x=NULL, y=TEXT)]},
    },
)
WRITTEN = {"must": 1, "limit": None, "note": None, "rows": [{"x": None}, {"x": None, "y": ""}]}
MEANT = {"must": 1, "note": None, "rows": [{}, {"x": None, "y": ""}]}


def test_optional_properties_keep_strict_mode():
    form = client_for(STRICT).codec.strict_form(OPTIONAL)
    assert form["required"] == list(OPTIONAL["properties"])
    assert "5" in form["properties"]["limit"]["description"]
    assert Draft202012Validator(form).is_valid(WRITTEN)
    assert arguments(WRITTEN, OPTIONAL, STRICT, strict=True) == MEANT
    assert arguments(WRITTEN, OPTIONAL, STRICT) == WRITTEN


def test_a_typed_answer_loses_the_nulls_that_stand_for_nothing():
    output = OutputSchema(name="A", json_schema=OPTIONAL)
    request = ModelRequest(messages=[Message.from_prompt("Go.")], output_schema=output)
    response = read({"type": "text", "text": json.dumps(WRITTEN)}, request, STRICT)
    assert json.loads(response.text) == MEANT


def test_where_null_differs_from_absent_the_model_is_not_made_to_write_it():
    assert client_for(STRICT).codec.strict_form(having(owner={"type": ["string", "null"]})) is None
