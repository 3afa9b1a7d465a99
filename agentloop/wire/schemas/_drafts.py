"""Rewrites a schema of any draft, or of OpenAPI, as valid JSON Schema 2020-12.

Vendors check a schema against that draft, and refuse the whole request for one slip. A keyword
whose value has no meaning is dropped.
"""

import re
from typing import Any

from agentloop.record import Json
from agentloop.wire.schemas._nodes import (
    DEFINITIONS,
    HOLD_LIST,
    HOLD_NAMED,
    HOLD_ONE,
    map_children,
    resolve,
)

_TYPES = {"array", "boolean", "integer", "null", "number", "object", "string"}
_NUMBERS = "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf"
_COUNTS = "minLength maxLength minItems maxItems minProperties maxProperties"
_VALUE_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(HOLD_ONE, (dict, bool)),
    **dict.fromkeys([*HOLD_LIST, "required", "enum", "examples"], (list, tuple)),
    **dict.fromkeys([*HOLD_NAMED, "dependentRequired"], (dict,)),
    **dict.fromkeys(["title", "description", "pattern", "format", "$ref"], (str,)),
    **dict.fromkeys(["uniqueItems", "deprecated", "readOnly", "writeOnly"], (bool,)),
    **dict.fromkeys(f"{_NUMBERS} {_COUNTS}".split(), (int, float)),
}
# These name the schema or its draft, and would change how its references are read.
_IDENTIFIERS = ("$schema", "$id", "id", "$anchor", "$comment")


def modernised(schema: Json) -> Json:
    """A valid copy, in which every reference names a definition at the root, or the root."""
    return _Moderniser(schema).run()


class _Moderniser:
    def __init__(self, root: Json) -> None:
        self._root = root
        self._names: dict[str, str] = {}
        self._waiting: list[tuple[str, Any]] = []

    def run(self) -> Json:
        schema, definitions = self._node(self._root), {}
        while self._waiting:
            name, target = self._waiting.pop(0)
            definitions[name] = self._node(target)
        return {**schema, "$defs": definitions} if definitions else schema

    def _node(self, schema: Any) -> Json:
        if not isinstance(schema, dict):
            return {"not": {}} if schema is False else {}
        node = {k: v for k, v in schema.items() if k not in _IDENTIFIERS and k not in DEFINITIONS}
        _update_keywords(node)
        node = {name: value for name, value in node.items() if _is_valid(name, value)}
        _update_type(node)
        _update_required(node)
        if "$ref" in node and (reference := self._reference(node.pop("$ref"))):
            node["$ref"] = reference
        return map_children(node, self._node)

    def _reference(self, reference: str) -> str | None:
        """Generators also point into `properties`, at nothing, or at other documents."""
        target = resolve(reference, self._root)
        if not isinstance(target, dict):
            return None
        if target is self._root:
            return "#"
        if reference not in self._names:
            name = re.sub(r"[^\w.-]", "_", reference.rpartition("/")[2], flags=re.ASCII)
            while name in self._names.values():
                name += "_"
            self._names[reference] = name
            self._waiting.append((name, target))
        return f"#/$defs/{self._names[reference]}"


def _update_keywords(node: Json) -> None:
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if node.get(exclusive) is True:
            node[exclusive] = node.pop(bound, None)
    rest = node.pop("additionalItems", None)
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], rest
    if isinstance(dependencies := node.pop("dependencies", None), dict):
        for name, needs in dependencies.items():
            keyword = "dependentRequired" if isinstance(needs, list) else "dependentSchemas"
            node[keyword] = {**node.get(keyword, {}), name: needs}


def _is_valid(name: str, value: Any) -> bool:
    if name not in _VALUE_TYPES:
        return value is not None or name in ("default", "const")
    if isinstance(value, bool):
        return bool in _VALUE_TYPES[name]
    may_be_empty = name not in HOLD_LIST and name != "enum"
    return isinstance(value, _VALUE_TYPES[name]) and bool(may_be_empty or value)


def _update_type(node: Json) -> None:
    nullable, given = node.pop("nullable", None) is True, node.get("type", [])
    kinds = [str(kind).lower() for kind in (given if isinstance(given, list) else [given])]
    if not kinds or not _TYPES.issuperset(kinds):
        node.pop("type", None)
        return
    kinds = list(dict.fromkeys([*kinds, "null"] if nullable else kinds))
    node["type"] = kinds[0] if len(kinds) == 1 else kinds


def _update_required(node: Json) -> None:
    """Draft 3 marks a property as required in its own schema."""
    properties = node.get("properties", {})
    marked = [k for k, v in properties.items() if isinstance(v, dict) and v.get("required") is True]
    if marked or "required" in node:
        names = [name for name in node.get("required", ()) if isinstance(name, str)]
        node["required"] = list(dict.fromkeys([*names, *marked]))
