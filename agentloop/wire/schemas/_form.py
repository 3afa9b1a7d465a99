"""A schema in the form that one target takes. It accepts at least what the original does."""

import re
import unicodedata
from typing import NamedTuple

from agentloop.record import Json
from agentloop.wire.schemas._drafts import modernised
from agentloop.wire.schemas._nodes import any_of, describe, map_children, resolve, types_of
from agentloop.wire.schemas._root import with_plain_root
from agentloop.wire.schemas._rules import SchemaRules

# Definitions that each use the next one twice would otherwise grow exponentially when written out.
MAX_INLINED_REFERENCES = 500

_KEYWORDS_OF_TYPE = {
    "object": ("properties", "required", "additionalProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
}


class Form(NamedTuple):
    """A schema for a target, and the original name of each property that was renamed in it."""

    schema: Json
    original_names: dict[str, str]


def form_of(schema: Json, rules: SchemaRules) -> Form:
    """The form of `schema` that fits `rules`."""
    root = with_plain_root(modernised(schema))
    if not rules.references:
        root = _Inliner(root).node({k: v for k, v in root.items() if k != "$defs"}, ("#",))
    fitter = _Fitter(rules, root)
    fitted = fitter.node(root)
    return Form(fitted, {alias: name for name, alias in fitter.aliases.items()})


class _Inliner:
    def __init__(self, root: Json) -> None:
        self._root, self._count = root, 0

    def node(self, schema: Json, within: tuple[str, ...]) -> Json:
        node = map_children(schema, lambda child: self.node(child, within))
        if not (reference := node.pop("$ref", None)):
            return node
        target = resolve(reference, self._root)
        self._count += 1
        if reference in within or self._count > MAX_INLINED_REFERENCES:
            return {**{k: target[k] for k in ("type", "description") if k in target}, **node}
        return {**self.node(target, (*within, reference)), **node}


class _Fitter:
    def __init__(self, rules: SchemaRules, root: Json) -> None:
        self._rules, self._root = rules, root
        self.aliases: dict[str, str] = {}

    def node(self, schema: Json) -> Json:
        node = dict(schema)
        if "properties" in node and node.get("type") == "object":
            unnamed = [name for name in node.get("required", ()) if name not in node["properties"]]
            node["properties"] = node["properties"] | {name: {} for name in unnamed}
        self._replace_keywords(node)
        self._fit_array(node)
        refused = [name for name, value in node.items() if self._refuses(name, value)]
        moved = {name: node.pop(name) for name in refused}
        node = map_children(node, self.node)
        describe(node, {name: value for name, value in moved.items() if value is not None})
        self._rename(node)
        self._fit_type(node)
        return node

    def _replace_keywords(self, node: Json) -> None:
        refused = self._rules.refused_keywords
        if "oneOf" in node and "oneOf" in refused and "anyOf" not in node:
            node["anyOf"] = node.pop("oneOf")
        if "const" in node and "const" in refused:
            node["enum"] = [node.pop("const")]
        if "allOf" in refused and len(node.get("allOf", ())) == 1:
            node.update({**node.pop("allOf")[0], **node})

    def _fit_array(self, node: Json) -> None:
        if members := node.get("prefixItems"):
            rest = node.get("items", True)
            if rest is False:
                node["maxItems"] = min(node.get("maxItems", len(members)), len(members))
            if node.get("maxItems", len(members) + 1) > len(members):
                members = [*members, {} if rest is True else rest]
            if not self._rules.tuples:
                positions = node.pop("prefixItems")
                node["items"] = any_of(members)
                if any(member != node["items"] for member in positions):
                    describe(node, {"prefixItems": positions})
        if "array" in types_of(node) and not isinstance(node.get("items"), dict):
            node["items"] = {}

    def _refuses(self, name: str, value: object) -> bool:
        rules = self._rules
        if name in rules.refused_keywords:
            return True
        if name in rules.values:
            return value not in [*rules.values[name]]
        if name == "enum" and rules.only_text_enums and isinstance(value, list):
            return not all(isinstance(each, str) for each in value)
        if name in ("pattern", "patternProperties") and rules.refused_regex:
            patterns = value if isinstance(value, dict) else [str(value)]
            return any(_is_unportable(each, rules.refused_regex) for each in patterns)
        return False

    def _rename(self, node: Json) -> None:
        if self._rules.property_names:
            if "properties" in node:
                node["properties"] = {
                    (alias := self._alias(name)): form if alias == name else {"title": name, **form}
                    for name, form in node["properties"].items()
                }
            if "required" in node:
                node["required"] = [self._alias(name) for name in node["required"]]

    def _alias(self, name: str) -> str:
        if re.fullmatch(self._rules.property_names or "", name):
            return name
        if name not in self.aliases:
            letters = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
            stem = re.sub(r"\W+", "_", letters).strip("_")[-56:]
            stem = alias = stem if stem[:1].isalpha() else f"p_{stem}".rstrip("_")
            # The text of the schema holds every name that is in use, at any level.
            taken, number = repr(self._root), 1
            while repr(alias) in taken or alias in self.aliases.values():
                number += 1
                alias = f"{stem}_{number}"
            self.aliases[name] = alias
        return self.aliases[name]

    def _fit_type(self, node: Json) -> None:
        kinds = types_of(node)
        if "anyOf" in node:
            if kinds and not self._rules.type_beside_union:
                shared = {k: node.pop(k) for k in list(node) if k not in ("anyOf", "description")}
                node["anyOf"] = [{**shared, **member} for member in node["anyOf"]]
        elif len(kinds) > 1 and not self._rules.type_lists:
            del node["type"]
            node["anyOf"] = [
                {"type": kind}
                | {k: node.pop(k) for k in _KEYWORDS_OF_TYPE.get(kind, ()) if k in node}
                for kind in kinds
            ]


def _is_unportable(pattern: str, refused_regex: str) -> bool:
    # An escaped sign is a literal, and no part of the syntax that is looked for.
    if re.search(refused_regex, re.sub(r"\\\W", "_", pattern)):
        return True
    try:
        # Without the nested brackets and doubled signs, about which Python would warn.
        re.compile(re.sub(r"(?<=\[)\[|(?<=&)&|(?<=\|)\||(?<=~)~|(?<=-)-", r"\\\g<0>", pattern))
    except (re.error, OverflowError):
        return True
    return False
