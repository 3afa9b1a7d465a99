"""Arguments as models really write them, against signatures and against explicit schemas."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, NotRequired

import pytest
from pydantic import BaseModel, BeforeValidator, Field, StrictInt
from scenes import results
from typing_extensions import Doc, TypedDict

from agentloop import Agent, tool
from agentloop.errors import ConfigurationError
from agentloop.testing import FakeClient, call

REFUSED = object()


def received(function, **arguments):
    """The repr of what the function was given, or REFUSED."""
    agent = Agent([function], client=FakeClient(call("take", **arguments), "Done."))
    [result] = results(agent.run_result("Go").transcript)
    assert result.is_error == result.content.startswith("Invalid arguments")
    return REFUSED if result.is_error else result.content


def by_signature(hint):
    def take(x: hint = "default"):
        return repr(x)

    return take


def by_schema(schema, **root):
    parameters = {"type": "object", "properties": {"x": schema}, **root}
    return tool(by_signature(Any), parameters=parameters)


def shown(expected):
    return expected if expected is REFUSED else repr(expected)


class Cat(TypedDict):
    kind: Literal["cat"]
    age: int


class Dog(TypedDict):
    kind: Literal["dog"]
    age: str
    toys: list[str]
    size: NotRequired[int]


@pytest.mark.parametrize("explicit", [False, True], ids=["signature", "schema"])
@pytest.mark.parametrize(
    ("hint", "given", "expected"),
    [
        (int, "50", 50),
        (int, 5.0, 5),
        (int, 5.5, REFUSED),
        (int, True, REFUSED),
        (int, "fifty", REFUSED),
        (int, None, "default"),
        (int | None, None, None),
        (int | None, "5", 5),
        (int | str, "5", "5"),
        (Annotated[int, Field(le=9)], "50", REFUSED),
        (float, "2.5", 2.5),
        (float, "nan", REFUSED),
        (bool, "false", False),
        (Literal[1, 2], "2", 2),
        (Literal[1, 2], "3", REFUSED),
        (Literal[1, "auto"], "1", 1),
        (list[int], "[3, 5]", [3, 5]),
        (list[int], '["3"]', [3]),
        (list[int], '"[3, 5]"', REFUSED),
        (list[int], "[3, 5", REFUSED),
        (list[int], "3", REFUSED),
        (list[int], [None], REFUSED),
        (list[int] | None, " [3] ", [3]),
        (list[str], ["[3]"], ["[3]"]),
        (list[int] | str, "[3]", "[3]"),
        (str, '{"a": 1}', '{"a": 1}'),
        (Any, "[3]", "[3]"),
        (dict[str, list[int]], {"a": "[1]"}, {"a": [1]}),
        (dict[str, int], {"a": None}, REFUSED),
        (list[Cat], ['{"kind": "cat", "age": "2"}'], [{"kind": "cat", "age": 2}]),
        (Cat, {"kind": "cat", "age": None}, REFUSED),
        (
            Cat | Dog,
            {"kind": "dog", "age": "2", "toys": '["ball"]', "size": None},
            {"kind": "dog", "age": "2", "toys": ["ball"]},
        ),
    ],
)
def test_both_kinds_of_tool_convert_alike(explicit, hint, given, expected):
    function = by_signature(hint)
    if explicit:
        function = tool(function, parameters=tool(function).schema.parameters)
    assert received(function, x=given) == shown(expected)


def test_conversion_leaves_strict_types_and_own_validators_alone():
    def take(a: Annotated[list[str], BeforeValidator(str.split)], b: list[int], c: StrictInt = 0):
        return repr((a, b))

    assert received(take, a="[1, 2]", b="[1]") == repr((["[1,", "2]"], [1]))
    assert received(take, a="", b=[], c="5") is REFUSED


def test_a_misspelt_parameter_is_refused_even_if_it_is_null():
    assert received(by_signature(int), y=None) is REFUSED


def test_an_empty_name_stands_for_no_arguments():
    assert received(tool(lambda: "ran", name="take"), **{"": {}}) == "ran"


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": r"^\p{L}+$"}, "größe", "a1"),
        ({"pattern": r"^(?<year>\d{4})-\k<year>$"}, "2026-2026", "2026-2027"),
        ({"pattern": r"^(?!\.)[^]+$"}, "a\nb", ".a"),
        ({"pattern": r"(?i)^[[:alpha:]]+\z"}, "Tea", "a:"),
        ({"pattern": r"^\<\u{1F600}\>$"}, "<\U0001f600>", "\U0001f600"),
        ({"pattern": "^(a+)+$"}, "aa", "a" * 100 + "\n"),
        ({"multipleOf": 0.01}, 19.99, 19.995),
        ({"type": "string", "enum": ["a"], "nullable": True}, None, "b"),
        ({"type": "array", "items": [{"type": "string"}]}, ["a", 1], [1]),
        ({"minimum": 0, "exclusiveMinimum": True}, 1, 0),
    ],
)
@pytest.mark.parametrize("root", [{}, {"$schema": "http://json-schema.org/draft-07/schema#"}])
def test_schemas_in_other_dialects_are_enforced(schema, root, good, bad):
    function = by_schema(schema, **root)
    assert (received(function, x=good), received(function, x=bad)) == (repr(good), REFUSED)


def test_a_pattern_that_cannot_be_checked_is_refused():
    with pytest.raises(ConfigurationError, match=r"the pattern '\(' cannot be checked"):
        _ = by_schema({"pattern": "("}).schema


def test_a_deep_union_is_converted_without_trying_every_path():
    def member(tag):
        return {"properties": {"tag": {"const": tag}, "n": {"type": "integer"}}}

    chain = {"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#/properties/x"}}]}
    chain["anyOf"] += [{"type": "object", **member(tag)} for tag in "ab"]
    given, expected = {"tag": "b", "n": "1"}, {"tag": "b", "n": 1}
    for _ in range(30):
        given, expected = [given], [expected]
    assert received(by_schema(chain), x=given) == repr(expected)


@dataclass
class Pot:
    litres: Annotated[float, "Up to the brim"]


class Leaf(BaseModel):
    grams: Annotated[int, "Dry weight", Field(alias="g")]


class Cup(TypedDict):
    hot: NotRequired[Annotated[bool, "Warmed first"]]


def test_text_in_annotated_is_a_description():
    def brew(
        minutes: Annotated[int, "Two to five", Field(ge=2)],
        things: tuple[Pot, Leaf, Cup],
        names: list[Annotated[str, "A first name"]],
        sugar: Annotated[int, Doc("Lumps")] | None = None,
    ):
        """Brew.

        Args:
            minutes: Of steeping.
        """

    def descriptions(schema):
        return [each.get("description") for each in schema["properties"].values()]

    schema = tool(brew).schema.parameters
    expected = ["Two to five\nOf steeping.", None, "Each item: A first name", "Lumps"]
    assert descriptions(schema) == expected
    nested = [text for each in schema["$defs"].values() for text in descriptions(each)]
    assert nested == ["Warmed first", "Dry weight", "Up to the brim"]
