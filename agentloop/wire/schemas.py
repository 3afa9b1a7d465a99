"""Puts a JSON Schema in the form that a vendor's strict mode takes, if its meaning survives.

Closing an object to properties that it never named is the only narrowing allowed. No constraint
is dropped and no optional property becomes required: such a schema is sent as it is, not strict.
"""

from collections.abc import Collection, Mapping
from graphlib import CycleError, TopologicalSorter
from types import MappingProxyType
from typing import NamedTuple

from agentloop.record import Json

_STRUCTURE = {"type", "properties", "required", "additionalProperties", "items", "enum", "const"}
_STRUCTURE |= {"anyOf", "$ref", "$defs", "definitions", "title", "description"}
_NOTES = {"default", "examples", "deprecated", "readOnly", "writeOnly", "$comment", "$schema"}
_SAY_WHAT_FITS = {"type", "anyOf", "allOf", "$ref", "enum", "const"}


class StrictRules(NamedTuple):
    """What one vendor's strict mode accepts, beyond types, objects, lists, enums and `anyOf`.

    Attributes:
        keywords: Further keywords that it takes with any value, such as "pattern" or "allOf".
        values: Keywords that it takes with some values only, such as "format".
        optional_properties: Whether a property may be missing from `required`.
        recursion: Whether a definition may refer to itself.
        most_levels: Of objects within objects, as written.
        most_properties: In the whole schema, as is `most_enum_values`.
    """

    keywords: Collection[str] = ()
    values: Mapping[str, Collection[object]] = MappingProxyType({})
    optional_properties: bool = False
    recursion: bool = False
    most_levels: int = 10
    most_properties: int = 5000
    most_enum_values: int = 1000


def strict_schema(schema: Json, rules: StrictRules) -> Json | None:
    """A strict copy of `schema`, or None if `rules` allow none with the same meaning."""
    if schema.get("type") != "object" or schema.keys() & {"anyOf", "oneOf", "allOf", "$ref"}:
        return None
    rewriter = _Rewriter(schema, rules)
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
    def __init__(self, root: Json, rules: StrictRules) -> None:
        self._root, self._rules = root, rules
        self._properties = self._enum_values = 0
        self.references: dict[str, set[str]] = {}

    def node(self, schema: Json, owner: str, level: int) -> Json:
        """Rewrite one subschema of the definition `owner`."""
        node = self._keywords(schema)
        _require(node.keys() & _SAY_WHAT_FITS)
        kinds = node.get("type", ())
        kinds = [kinds] if isinstance(kinds, str) else kinds
        if "object" in kinds:
            self._close(node, owner, level + 1)
            level += 1
        else:
            _require(not node.keys() & {"properties", "required", "additionalProperties"})
        if "array" in kinds or "items" in node:
            node["items"] = self.node(node.get("items", {}), owner, level)
        for name in node.keys() & {"anyOf", "allOf"}:
            # Closed objects that must all fit would refuse each other's properties.
            _require("object" not in kinds and (name == "anyOf" or len(node[name]) == 1))
            node[name] = [self.node(member, owner, level) for member in node[name]]
        for name in node.keys() & {"$defs", "definitions"}:
            _require(schema is self._root)
            node[name] = {k: self.node(v, f"#/{name}/{k}", 0) for k, v in node[name].items()}
        self._enum_values += len(node.get("enum", ()))
        _require(self._enum_values <= self._rules.most_enum_values)
        return self._reference(node, owner) if "$ref" in node else node

    def _keywords(self, schema: Json) -> Json:
        node = schema.copy()
        if "discriminator" in node and "oneOf" in node and "anyOf" not in node:
            del node["discriminator"]  # its tag already keeps the members apart
            node["anyOf"] = node.pop("oneOf")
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
        _require(rules.optional_properties or len(required) == len(properties))
        self._properties += len(properties)
        _require(level <= rules.most_levels and self._properties <= rules.most_properties)
        node["properties"] = {k: self.node(v, owner, level) for k, v in properties.items()}
        node["additionalProperties"] = False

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
