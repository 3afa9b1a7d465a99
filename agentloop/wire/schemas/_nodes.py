"""Small questions about a subschema, and the walk over those inside it."""

import json
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from agentloop.record import Json

UNIONS = ("anyOf", "oneOf", "allOf")
DEFINITIONS = ("$defs", "definitions")
HOLD_ONE = frozenset(
    {"items", "additionalProperties", "contains", "propertyNames", "not", "if", "then", "else"}
    | {"unevaluatedItems", "unevaluatedProperties"}
)
HOLD_LIST = frozenset({*UNIONS, "prefixItems"})
HOLD_NAMED = frozenset({"properties", "patternProperties", "dependentSchemas", *DEFINITIONS})


def map_children(node: Json, change: Callable[[Any], Any]) -> Json:
    """A copy of `node` in which each direct subschema has been through `change`."""
    copy = dict(node)
    for name, value in node.items():
        if name in HOLD_NAMED:
            copy[name] = {key: change(child) for key, child in value.items()}
        elif name in HOLD_LIST:
            copy[name] = [change(child) for child in value]
        elif name in HOLD_ONE and not isinstance(value, bool):
            copy[name] = change(value)
    return copy


def types_of(node: Json) -> list[str]:
    """The types that a subschema names."""
    kinds = node.get("type", [])
    return [kinds] if isinstance(kinds, str) else list(kinds)


def resolve(reference: str, root: Json) -> Any:
    """What a JSON pointer within the schema points to, or None."""
    start, *steps = unquote(reference).split("/")
    target: Any = root if start == "#" else None
    for step in steps:
        if isinstance(target, list):
            target = {str(index): member for index, member in enumerate(target)}
        step = step.replace("~1", "/").replace("~0", "~")
        target = target.get(step) if isinstance(target, dict) else None
    return target


def alternatives(node: Any, root: Json) -> Iterator[Json]:
    """A subschema, and all that its unions and references apply to the same value."""
    waiting, seen = [node], set()
    while waiting:
        node = waiting.pop()
        if isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            waiting += [member for name in UNIONS for member in node.get(name, ())]
            waiting += [resolve(node["$ref"], root)] if "$ref" in node else []


def admits_null(node: Json, root: Json) -> bool:
    """Whether null may be a value of this subschema."""
    return any(
        "null" in (types_of(each) or ["null"])
        and None in each.get("enum", [each.get("const")])
        and ("type" in each or not each.keys() & {*UNIONS, "$ref"})
        for each in alternatives(node, root)
    )


def describe(node: Json, keywords: Json) -> None:
    """Add keywords to a description, where the model still reads them."""
    if keywords:
        said = json.dumps(keywords, ensure_ascii=False, default=str)
        node["description"] = f"{node.get('description', '')}\nJSON Schema: {said}".lstrip("\n")


def any_of(members: list[Json]) -> Json:
    """A subschema that takes what any of the members takes."""
    distinct = list({repr(member): member for member in members}.values())
    if not distinct or {} in distinct:
        return {}
    return dict(distinct[0]) if len(distinct) == 1 else {"anyOf": distinct}
