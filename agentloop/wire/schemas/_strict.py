"""Puts a JSON Schema in the form that a vendor's strict mode takes, if its meaning survives.

Closing an object to properties that it never named is the only narrowing allowed. No constraint
is dropped: such a schema is sent as it is, not strict.
"""

import re
from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from itertools import chain

from agentloop.record import Json
from agentloop.wire.schemas._nodes import admits_null, describe, types_of
from agentloop.wire.schemas._rules import UNPORTABLE_REGEX, StrictRules

# Of all names of properties and definitions, and all listed values.
MAX_CHARACTERS = 120_000
# An enum with more values than this has a limit of its own.
LONG_ENUM_VALUES = 250
MAX_LONG_ENUM_CHARACTERS = 15_000

_STRUCTURE = {"type", "properties", "required", "additionalProperties", "items", "enum", "const"}
_STRUCTURE |= {"anyOf", "$ref", "$defs", "definitions", "title", "description"}
_NOTES = {"default", "examples", "deprecated", "readOnly", "writeOnly", "$comment", "$schema"}
_SAY_WHAT_FITS = {"type", "anyOf", "allOf", "$ref", "enum", "const"}
_TYPE_NAMES: dict[type, set[str]] = {
    str: {"string"},
    int: {"integer", "number"},
    float: {"number"},
    bool: {"boolean"},
    type(None): {"null"},
}


def strict_schema(
    schema: Json, rules: StrictRules, *, optional_as_null: bool = False
) -> Json | None:
    """A strict copy of `schema`, or None if `rules` allow none with the same meaning.

    With `optional_as_null`, where every property must be required, null stands for an absent one.
    Such nulls must be taken out of the reply, as they are for `Codec.strict_form`.
    """
    if schema.get("type") != "object" or schema.keys() & {"anyOf", "oneOf", "allOf", "$ref"}:
        return None
    rewriter = _Rewriter(schema, rules, optional_as_null)
    try:
        strict = rewriter.node(schema, "#", 0)
    except (_UnfitError, TypeError, AttributeError):  # the last two mean a malformed schema
        return None
    return strict if rules.recursion or not _has_cycle(rewriter.references) else None


class _UnfitError(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _UnfitError


class _Rewriter:
    def __init__(self, root: Json, rules: StrictRules, optional_as_null: bool) -> None:
        self._root, self._rules, self._optional_as_null = root, rules, optional_as_null
        self._properties = self._enum_values = self._characters = 0
        self.references: dict[str, set[str]] = {}

    def node(self, schema: Json, owner: str, level: int) -> Json:
        """Rewrite one subschema of the definition `owner`."""
        node = self._keywords(schema)
        _require(node.keys() & _SAY_WHAT_FITS)
        kinds = types_of(node)
        if "object" in kinds:
            self._close(node, owner, level + 1)
            level += 1
        else:
            _require(not node.keys() & {"properties", "required", "additionalProperties"})
        if "array" in kinds or "items" in node:
            node["items"] = self.node(node.get("items", {}), owner, level)
        for name in node.keys() & {"anyOf", "allOf"}:
            # Vendors refuse a type beside a union, and closed objects that must all fit would
            # refuse each other's properties.
            _require(not kinds and (name == "anyOf" or len(node[name]) == 1))
            node[name] = [self.node(member, owner, level) for member in node[name]]
        for name in node.keys() & {"$defs", "definitions"}:
            _require(schema is self._root)
            node[name] = {k: self.node(v, f"#/{name}/{k}", 0) for k, v in node[name].items()}
        self._count(node)
        return self._reference(node, owner) if "$ref" in node else node

    def _count(self, node: Json) -> None:
        rules = self._rules
        values = [node["const"]] if "const" in node else node.get("enum", [])
        # Vendors refuse a listed value that is a list or an object, or not of the stated type.
        kinds = set(types_of(node) or chain(*_TYPE_NAMES.values()))
        _require(all(kinds & _TYPE_NAMES.get(type(value), set()) for value in values))
        names = [
            name for key in ("properties", "$defs", "definitions") for name in node.get(key, ())
        ]
        texts = [*names, *map(str, values)]
        # A grammar holds these as literals, in which vendors refuse what JSON must escape.
        _require(not any(re.search(r'["\\\x00-\x1f]', text) for text in texts))
        characters = sum(map(len, texts))
        self._enum_values += len(values)
        self._characters += characters
        _require(self._enum_values <= rules.most_enum_values)
        _require(self._characters <= MAX_CHARACTERS)
        _require(len(values) <= LONG_ENUM_VALUES or characters <= MAX_LONG_ENUM_CHARACTERS)

    def _keywords(self, schema: Json) -> Json:
        node = schema.copy()
        if "discriminator" in node and "oneOf" in node and "anyOf" not in node:
            del node["discriminator"]  # its tag already keeps the members apart
            node["anyOf"] = node.pop("oneOf")
        _require(not re.search(rf"{UNPORTABLE_REGEX}|\\[bB]", node.get("pattern", "")))
        for name in node.keys() - _STRUCTURE:
            if name in self._rules.keywords or node[name] in [*self._rules.values.get(name, ())]:
                continue
            _require(name in _NOTES)
            del node[name]
        return node

    def _close(self, node: Json, owner: str, level: int) -> None:
        rules, properties = self._rules, node.get("properties", {})
        if node.get("additionalProperties") is not False:
            # Below the root, an object that names no property is meant to take any.
            _require("additionalProperties" not in node)
            _require(properties or (owner == "#" and level == 1 and "properties" in node))
        required = set(node.setdefault("required", []))
        _require(required <= set(properties))
        self._properties += len(properties)
        _require(level <= rules.most_levels and self._properties <= rules.most_properties)
        node["properties"] = {k: self.node(v, owner, level) for k, v in properties.items()}
        node["additionalProperties"] = False
        if not rules.optional_properties and len(required) < len(properties):
            _require(self._optional_as_null)
            for name in properties.keys() - required:
                node["properties"][name] = self._required(
                    properties[name], node["properties"][name]
                )
            node["required"] = list(properties)

    def _required(self, original: Json, strict: Json) -> Json:
        """An optional property, as one that is always given."""
        if admits_null(original, self._root):
            # Null is a value here, so only a default can stand for leaving the property out.
            _require("default" in original)
        else:
            notes: Json = {
                name: strict.pop(name) for name in ("title", "description") if name in strict
            }
            members = strict["anyOf"] if strict.keys() == {"anyOf"} else [strict]
            strict = {**notes, "anyOf": [*members, {"type": "null"}]}
        if original.get("default") is not None:
            describe(strict, {"default": original["default"]})
        return strict

    def _reference(self, node: Json, owner: str) -> Json:
        target = node.pop("$ref")
        section, _, name = target.removeprefix("#/").partition("/")
        defined = section in ("$defs", "definitions") and name in self._root.get(section, ())
        _require((defined or target == "#") and node.keys() <= {"title", "description", *_NOTES})
        self.references.setdefault(owner, set()).add(target)
        # Vendors refuse a reference that has anything beside it.
        return {**node, "anyOf": [{"$ref": target}]} if node else {"$ref": target}


def _has_cycle(references: Mapping[str, set[str]]) -> bool:
    try:
        TopologicalSorter(references).prepare()
    except CycleError:
        return True
    return False
