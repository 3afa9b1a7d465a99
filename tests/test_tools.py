"""Schemas from signatures and docstrings, under postponed annotations."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, partial, wraps
from typing import TYPE_CHECKING, Annotated, Final, Literal

import pytest
from agentloop_tools import web_search
from pydantic import AfterValidator, Field
from scenes import add, results

from agentloop import Agent, ApprovalRequired, tool
from agentloop.errors import ConfigurationError
from agentloop.testing import FakeClient, call
from agentloop.transcript import ImagePart

if TYPE_CHECKING:
    from decimal import Decimal


@dataclass
class Address:
    city: str


class Opaque:
    pass


def outcome(function, wanted):
    agent = Agent([function], client=FakeClient(wanted, "Done."), deps="deps")
    return results(agent.run_result("Go").transcript)[0]


def test_the_schema_comes_from_the_signature_and_docstring():
    def ship(
        speed: Literal["slow", "fast"],
        deps: Decimal,
        boxes: Annotated[int, Field(ge=1)] = 1,
        note: str = Field("", description="For the driver."),
    ) -> Decimal:
        """Ship an order.

        Args:
            speed: How soon.
        """

    schema = tool(ship).schema
    assert (schema.name, schema.description) == ("ship", "Ship an order.")
    assert schema.parameters == {
        "type": "object",
        "additionalProperties": False,
        "required": ["speed"],
        "properties": {
            "speed": {"type": "string", "enum": ["slow", "fast"], "description": "How soon."},
            "boxes": {"type": "integer", "minimum": 1, "default": 1},
            "note": {"type": "string", "default": "", "description": "For the driver."},
        },
    }


def test_dataclasses_and_names_that_pydantic_reserves_are_ordinary_parameters():
    def send(to: Address, model_config: int, _copy: bool, json: str = "j") -> list:
        return [to.city, model_config, _copy, json]

    assert tool(send).schema.parameters["$defs"]["Address"]["required"] == ["city"]
    wanted = call("send", to={"city": "Oslo"}, model_config=1, _copy=True)
    assert outcome(send, wanted).content == '["Oslo",1,true,"j"]'


def test_a_tool_cannot_change_the_arguments_in_the_transcript():
    def empty(items) -> None:
        items.clear()

    for made in (empty, tool(empty, parameters={"type": "object"})):
        assert not outcome(made, wanted := call("empty", items=[1])).is_error
        assert wanted.arguments == {"items": [1]}


def test_methods_partials_and_callable_objects_are_tools_and_stay_callable():
    class Counter:
        @tool(idempotent=True)
        def plus(self, n: int) -> int:
            return n + 1

        async def __call__(self, n: int) -> int:
            return n + 2

    assert (Counter().plus(1), tool(add)(1, 2), tool(add).__doc__) == (2, 3, "Add two numbers.")
    assert outcome(Counter().plus, call("plus", n=1)).content == "2"
    assert outcome(Counter(), call("Counter", n=1)).content == "3"
    assert outcome(partial(add, b=10), call("add", a=1)).content == "11"
    assert outcome(partial(add, b=10), call("add", a=1, b=0)).is_error


def test_media_in_a_result_stays_media():
    image = ImagePart.from_bytes(b"png", "image/png")
    result = outcome(tool(lambda: ["A chart:", image], name="plot"), call("plot"))
    assert (result.content, result.media) == ("A chart:", (image,))


def unresolved(price: Decimal): ...
def opaque(fine: int, thing: Opaque): ...
def variadic(*names: str): ...


class Shop:
    def stock(self, item: str): ...


def generator():
    yield


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ([unresolved], "parameter 'price'.*Decimal"),
        ([opaque], "parameter 'thing'"),
        ([variadic], "parameter 'names'"),
        ([generator], "yields"),
        ([Shop.stock], "take it from an instance"),
        ([lambda: 1], r"tool\(name="),
        ([add, add], "Two tools are named add"),
        ([web_search], r"pass web_search\(\)"),
        (["add"], "must be a function"),
        ([Agent(client=FakeClient())], r"pass its as_tool\(\.\.\.\)"),
        (add, "must be a list"),
        ([tool(add, parameters={"type": "nonsense"})], "not a valid JSON Schema"),
    ],
)
def test_a_tool_that_cannot_work_is_refused_when_the_agent_is_made(tools, message):
    with pytest.raises(ConfigurationError, match=message):
        Agent(tools, client=FakeClient())


def test_local_references_work_and_remote_ones_are_never_fetched(server):
    def with_reference(target):
        properties = {"a": {"$ref": target}, "b": True}
        return tool(add, parameters={"properties": properties, "$defs": {"n": {"type": "integer"}}})

    assert outcome(with_reference("#/$defs/n"), call("add", a=1.5, b=1)).is_error
    with pytest.raises(ConfigurationError, match="none is ever fetched"):
        Agent([with_reference(f"{server.url}/n.json")], client=FakeClient())
    assert server.connections == 0


def test_a_partial_or_a_decorator_around_a_tool_still_needs_approval():
    guarded = tool(add, needs_approval=True)
    decorated = wraps(guarded)(lambda **arguments: guarded(**arguments))
    for wrapped in (partial(guarded, b=1), partial(decorated, b=1), tool(partial(guarded, b=1))):
        agent = Agent([wrapped], client=FakeClient(wanted := call("add", a=1), "Done."))
        with pytest.raises(ApprovalRequired) as pause:
            agent.run("Go")
        approved = agent.converse(pause.value.transcript, decisions={wanted.id: True})
        assert results(approved)[0].content == "2"


def test_an_open_schema_does_not_let_the_model_override_a_partial():
    fixed = tool(partial(add, b=10), parameters={"type": "object"})
    assert "b: there is no such parameter" in outcome(fixed, call("add", a=1, b=0)).content


@pytest.mark.parametrize("given", [{"cents": True}, {"rate": "nan"}, {"ids": [1, "no"]}])
def test_values_that_only_resemble_the_type_run_nothing(given):
    def pay(cents: int = 1, rate: float = 1.0, ids: Iterable[int] = ()) -> None:
        pytest.fail("ran")

    assert outcome(pay, call("pay", **given)).content.startswith("Invalid arguments")


def bare(text: str, count: int, flag: bool) -> str:
    return repr((text, count, flag))


def bounded(text: str, flag: bool, count: int = Field(gt=1)) -> str:
    return repr((text, count, flag))


def converted(text: Annotated[str, AfterValidator(str.upper)], count: int, flag: bool) -> str:
    return repr((text, count, flag))


@pytest.mark.parametrize(
    ("function", "changes", "expected"),
    [
        (bare, {}, "('a', 1, True)"),
        (bare, {"count": "2", "flag": 0}, "('a', 2, False)"),
        (bare, {"count": True}, "Invalid arguments: count"),
        (bare, {"text": None}, "Invalid arguments: text"),
        (bare, {"other": 1}, "Invalid arguments: other"),
        (bounded, {}, "Invalid arguments: count"),
        (converted, {}, "('A', 1, True)"),
    ],
)
def test_plain_types_are_converted_and_constrained_like_any_other(function, changes, expected):
    given = {"text": "a", "count": 1, "flag": True} | changes
    assert outcome(function, call(function.__name__, **given)).content.startswith(expected)


def test_keywords_come_in_the_order_of_the_signature():
    cached = cache(bare)
    outcome(cached, call("bare", text="a", count=1, flag=True))
    outcome(cached, call("bare", flag=True, count=1, text="a"))
    assert cached.cache_info().hits == 1


def test_a_final_parameter_is_refused_by_name():
    def fixed(size: Final[int] = 5) -> None: ...

    with pytest.raises(ConfigurationError, match="parameter 'size'"):
        Agent([fixed], client=FakeClient())


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    a: The first.",
        ":param a: The first.",
        "Parameters\n----------\na : int\n    The first.",
    ],
)
def test_only_the_list_of_parameters_leaves_the_description(section):
    def delete(a: int): ...

    delete.__doc__ = f"Delete.\n\n{section}\n\nNever call it twice."
    schema = tool(delete).schema
    assert schema.description.split() == ["Delete.", "Never", "call", "it", "twice."]
    assert schema.parameters["properties"]["a"]["description"].startswith("The first.")


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), "3"])
def test_a_timeout_must_be_a_number_above_zero(seconds):
    with pytest.raises(ConfigurationError, match="timeout_seconds above 0"):
        tool(add, timeout_seconds=seconds)


@pytest.mark.parametrize(
    ("output_type", "advice"),
    [
        (add, "ends_run"),
        (partial(add, 1), "ends_run"),
        (tool(add), "ends_run"),
        (Shop().stock, "ends_run"),
        ([int, str], r"A \| B"),
    ],
)
def test_an_output_type_must_be_a_type(output_type, advice):
    with pytest.raises(ConfigurationError, match=advice):
        Agent(client=FakeClient()).run_result("Hello", output_type=output_type)
