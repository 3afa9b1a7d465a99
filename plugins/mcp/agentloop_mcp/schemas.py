"""Makes a usable schema of one that we cannot check arguments against.

The keywords at fault go, and all others stay. That can only let more arguments through, and the
server checks them itself.
"""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from jsonschema import Draft202012Validator
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from agentloop import tool
from agentloop.errors import ConfigurationError
from agentloop.record import Json
from agentloop_mcp.repairs import as_schema

_TYPES = {
    **{name: name for name in ("array", "boolean", "integer", "null", "number", "object")},
    **dict.fromkeys(("string", "str", "text"), "string"),
    **dict.fromkeys(("int", "int32", "int64", "long"), "integer"),
    **dict.fromkeys(("float", "float64", "double"), "number"),
    **dict.fromkeys(("dict", "map"), "object"),
    **dict.fromkeys(("list", "tuple"), "array"),
    "bool": "boolean",
}
_META = Draft202012Validator(Draft202012Validator.META_SCHEMA)


def repair_schema(schema: Json) -> Json:
    """A copy of `schema` that is valid JSON Schema 2020-12."""
    root = deepcopy(schema)
    for node in _nodes(root):
        _fix_common_mistakes(node)
        _drop_invalid(node)
        _drop_patterns(node)
    resolver = Registry().resolver_with_root(DRAFT202012.create_resource(root))
    for node in _nodes(root):
        try:
            resolver.lookup(node.get("$ref", "#"))
        except (Unresolvable, ValueError, TypeError):
            del node["$ref"]
    return root


def _nodes(node: Any) -> Iterator[Json]:
    """Each subschema, before those inside it, so that the caller can first make it valid."""
    if isinstance(node, dict):
        yield node
        for inner in DRAFT202012.subresources_of(node):
            yield from _nodes(inner)


def _fix_common_mistakes(node: Json) -> None:
    """Rewrite the invalid keywords whose meaning is clear."""
    for identifier in ("$schema", "$id"):
        node.pop(identifier, None)
    if given := node.pop("type", None):
        kinds = [
            _TYPES.get(str(k).lower()) for k in (given if isinstance(given, list) else [given])
        ]
        if all(kinds):
            node["type"] = kinds[0] if len(kinds) == 1 else list(dict.fromkeys(kinds))
    if isinstance(node.get("items"), list):
        node["prefixItems"] = node.pop("items")
    for keyword in ("properties", "patternProperties", "$defs", "definitions"):
        if isinstance(node.get(keyword), dict):
            node[keyword] = {name: as_schema(value) for name, value in node[keyword].items()}
    if isinstance(properties := node.get("properties"), dict):
        # Draft 3, like many handwritten schemas, marks a property as required in its own schema.
        if marked := [name for name, each in properties.items() if each.get("required") is True]:
            listed = node["required"] if isinstance(node.get("required"), list) else []
            node["required"] = [*listed, *(name for name in marked if name not in listed)]


def _drop_invalid(node: Json) -> None:
    for keyword in list(node):
        if not _META.is_valid({keyword: _without_subschemas(keyword, node[keyword])}):
            del node[keyword]


def _without_subschemas(keyword: str, value: Any) -> Any:
    """A keyword's value with its subschemas emptied, since each is judged when its turn comes."""
    if isinstance(value, list):
        return [{} if isinstance(each, dict) else each for each in value]
    return {} if isinstance(value, dict) and not keyword.startswith("dependen") else value


def _drop_patterns(node: Json) -> None:
    if "pattern" in node and not _can_be_checked({"pattern": node["pattern"]}):
        said = f"It must match the pattern {node.pop('pattern')}"
        node["description"] = f"{node.get('description', '')}\n{said}".lstrip("\n")
    names = dict.fromkeys(node.get("patternProperties", ()), True)
    if names and not _can_be_checked({"patternProperties": names}):
        for keyword in ("patternProperties", "additionalProperties", "unevaluatedProperties"):
            node.pop(keyword, None)


def _can_be_checked(schema: Json) -> bool:
    try:
        _ = tool(lambda: None, name="probe", parameters=schema).schema
    except ConfigurationError:
        return False
    return True
