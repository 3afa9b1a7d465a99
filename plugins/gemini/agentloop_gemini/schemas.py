"""The part of JSON Schema that Gemini reads. Values are still checked against the original."""

import json
from collections.abc import Iterator
from typing import Any

from agentloop.wire import Json
from agentloop.wire.schemas import PLAINEST, AllKeywordsBut, SchemaRules

_BASICS = "type title description enum items minimum maximum anyOf properties required"
_KEYWORDS = f"{_BASICS} $defs $ref format prefixItems minItems maxItems additionalProperties"

SCHEMAS = SchemaRules(
    property_names=PLAINEST.property_names,
    refused_keywords=AllKeywordsBut(_KEYWORDS.split()),
    tuples=True,
)
BASIC_SCHEMAS = PLAINEST._replace(refused_keywords=AllKeywordsBut(_BASICS.split()))


def fitted(schema: Json) -> Json:
    """A schema in the kit's form, under the further rules that Gemini has.

    A reference stands alone, a required property is defined beside its requirement and is part of
    no cycle, and an enum lists only text and numbers.
    """
    definitions = {f"#/$defs/{name}": each for name, each in schema.get("$defs", {}).items()}
    definitions["#"] = {name: value for name, value in schema.items() if name != "$defs"}
    users: dict[str, set[str]] = {}
    for name, each in definitions.items():
        for reference in _references(each):
            users.setdefault(reference, set()).add(name)
    forms = {name: _fit(each, _leading_to(name, users)) for name, each in definitions.items()}
    root = forms.pop("#")
    named = {name.removeprefix("#/$defs/"): form for name, form in forms.items()}
    return {**root, "$defs": named} if named else root


def _leading_to(goal: str, users: dict[str, set[str]]) -> set[str]:
    """The references from which `goal` can be reached, and `goal` itself."""
    found, waiting = {goal}, [goal]
    while waiting:
        new = users.get(waiting.pop(), set()) - found
        found |= new
        waiting += new
    return found


def _references(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        if "$ref" in node:
            yield node["$ref"]
        children = [node.get("items"), node.get("additionalProperties")]
        children += [*node.get("anyOf", ()), *node.get("prefixItems", ())]
        for child in (*children, *node.get("properties", {}).values()):
            yield from _references(child)


def _fit(schema: Any, cyclic: set[str]) -> Any:
    if not isinstance(schema, dict):
        return schema
    node = dict(schema)
    for name in node.keys() & {"items", "additionalProperties"}:
        node[name] = _fit(node[name], cyclic)
    for name in node.keys() & {"anyOf", "prefixItems"}:
        node[name] = [_fit(member, cyclic) for member in node[name]]
    if properties := node.get("properties", {}):
        node["properties"] = {name: _fit(each, cyclic) for name, each in properties.items()}
    required = node.get("required", ())
    allowed = [
        name
        for name in required
        if name in properties and cyclic.isdisjoint(_references(properties[name]))
    ]
    if len(allowed) < len(required):
        node["required"] = allowed
        _describe(node, "Always give", [name for name in required if name not in allowed])
    if any(type(value) not in (str, int, float) for value in node.get("enum", ())):
        _describe(node, "One of", node.pop("enum"))
    if "$ref" in node and len(node) > 1:
        reference = node.pop("$ref")
        node.setdefault("anyOf", [{"$ref": reference}])
    return node


def _describe(node: Json, label: str, values: list[Any]) -> None:
    said = f"{label}: {json.dumps(values, ensure_ascii=False, default=str)}"
    node["description"] = f"{node.get('description', '')}\n{said}".lstrip("\n")
