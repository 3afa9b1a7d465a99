import copy
from typing import Annotated, Literal

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field

from agentloop.wire.schemas import StrictRules, strict_schema

PLAIN = StrictRules()
TEXT = {"type": "string"}


def holding(value, **more):
    return {"type": "object", "properties": {"x": value}, "required": ["x"], **more}


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]
    tricks: list[str]


class Home(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    guest: Dog = Field(description="Stays a week.")
    note: str | None


class Tree(BaseModel):
    children: list["Tree"]


class Forest(BaseModel):
    first: Tree


def test_a_models_schema_is_closed_and_still_takes_its_values():
    schema = Home.model_json_schema()
    before = copy.deepcopy(schema)
    strict = strict_schema(schema, PLAIN)
    home = {"pet": {"kind": "cat"}, "guest": {"kind": "dog", "tricks": []}, "note": None}
    fits = Draft202012Validator(strict).is_valid
    assert fits(home)
    assert not fits({**home, "extra": 1})
    assert not fits({**home, "pet": {"kind": "cat", "tricks": []}})
    assert strict["properties"]["guest"] == {
        "description": "Stays a week.",
        "anyOf": [{"$ref": "#/$defs/Dog"}],
    }
    assert schema == before


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "items": TEXT},
        {"type": "object"},
        holding(TEXT, additionalProperties=True),
        holding(TEXT, anyOf=[holding(TEXT)]),
        holding({}),
        holding(True),
        holding({"type": "object"}),
        holding({"type": "object", "properties": {}}),
        holding({"type": "object", "additionalProperties": TEXT}),
        holding({"properties": {"y": TEXT}, "required": ["y"]}),
        holding({"type": "array"}),
        holding({"type": "array", "items": [TEXT]}),
        holding({"type": "string", "minLength": 1}),
        holding({"oneOf": [{"type": "integer"}, {"type": "number"}]}),
        holding({"type": "string", "anyOf": [{"const": "a"}, {"const": "b"}]}),
        holding({"enum": ["a", [1, 2]]}),
        holding({"type": "integer", "enum": ["1", "2"]}),
        holding({"enum": ['say "a"', "two\nlines"]}),
        holding({"enum": [f"{n:070}" for n in range(251)]}),
        holding({"const": "a" * 120_001}),
        holding({"$ref": "https://example.com/schema"}),
        holding({"$ref": "#/$defs/Missing"}),
        {"type": "object", "properties": {}, "required": ["x"]},
    ],
)
def test_a_schema_whose_meaning_would_change_has_no_strict_form(schema):
    assert strict_schema(schema, PLAIN) is None


@pytest.mark.parametrize(
    ("schema", "rules"),
    [
        ({"type": "object", "properties": {"x": TEXT}}, StrictRules(optional_properties=True)),
        (holding({"type": "string", "pattern": "a+"}), StrictRules(keywords={"pattern"})),
        (holding({"type": "string", "format": "date"}), StrictRules(values={"format": {"date"}})),
        (Forest.model_json_schema(), StrictRules(recursion=True)),
        (holding({"enum": list(range(1001))}), StrictRules(most_enum_values=1001)),
    ],
)
def test_each_vendors_rules_decide(schema, rules):
    assert strict_schema(schema, PLAIN) is None
    assert strict_schema(schema, rules)["additionalProperties"] is False


def test_notes_go_but_properties_with_their_names_stay():
    schema = {"type": "object", "properties": {"default": {**TEXT, "examples": ["a"]}}}
    strict = strict_schema({**schema, "required": ["default"]}, PLAIN)
    assert strict["properties"] == {"default": TEXT}


def test_a_tool_without_parameters_is_strict():
    strict = strict_schema({"type": "object", "properties": {}}, PLAIN)
    assert (strict["required"], strict["additionalProperties"]) == ([], False)


@pytest.mark.parametrize("pattern", ["^(?!x)", "(?<=a)b", r"(a)\1", r"\bword", "(?i)a", r"\p{L}"])
def test_a_pattern_that_no_grammar_can_hold_is_not_strict(pattern):
    assert strict_schema(holding({**TEXT, "pattern": pattern}), StrictRules({"pattern"})) is None
