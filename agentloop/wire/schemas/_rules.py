"""What a target takes in a schema, as data."""

from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import NamedTuple

UNPORTABLE_REGEX = r"\(\?[^:]|\\[1-9AGKQZhkpPz]|\\[ux]\{|[*+?}]\+|\[\[:"
"""Finds what engines disagree on: lookarounds, flags, named groups, backreferences and the like."""


class AllKeywordsBut(frozenset[str]):
    """For `refused_keywords`: all but those given, so also any that a schema's author made up."""

    def __contains__(self, keyword: object) -> bool:
        return not super().__contains__(keyword)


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


class SchemaRules(NamedTuple):
    """What one target takes in any schema, strict or not. The defaults suit most.

    Every form is valid JSON Schema 2020-12, whichever draft the original followed. Its root is a
    plain object with `properties`, each array has `items`, and each `$ref` names a definition.

    Attributes:
        strict: The rules of the target's strict mode, if it has one.
        property_names: A regular expression for the names that a tool's properties may have. It
            must allow up to 64 letters, digits and underscores, which replace any other name.
        refused_regex: Finds the syntax that the target refuses in a `pattern`. None finds none.
        refused_keywords: Those that it refuses. If "oneOf" or "const" is one, "anyOf" or "enum"
            takes its place.
        values: Keywords that it takes with some values only, such as "format".
        tuples: Whether it takes `prefixItems`. Otherwise `items` allows each member's type.
        references: Whether it takes `$ref`. Otherwise definitions are written out in place.
        type_lists: Whether `type` may be a list. Otherwise that becomes `anyOf`.
        type_beside_union: Whether `type` may stand beside `anyOf`, and not in its members.
        only_text_enums: Whether it refuses an `enum` with values other than text.
    """

    strict: StrictRules | None = None
    property_names: str | None = None
    refused_regex: str | None = UNPORTABLE_REGEX
    refused_keywords: Collection[str] = ()
    values: Mapping[str, Collection[object]] = MappingProxyType({})
    tuples: bool = False
    references: bool = True
    type_lists: bool = True
    type_beside_union: bool = True
    only_text_enums: bool = False


_BEYOND_THE_BASICS = """
    additionalProperties allOf const contains contentEncoding contentMediaType default
    dependentRequired dependentSchemas deprecated discriminator else examples exclusiveMaximum
    exclusiveMinimum format if maxContains maxItems maxLength maxProperties minContains minItems
    minLength minProperties multipleOf not oneOf pattern patternProperties propertyNames readOnly
    then unevaluatedItems unevaluatedProperties uniqueItems writeOnly
"""

PLAINEST = SchemaRules(
    property_names=r"[A-Za-z_][A-Za-z0-9_]{0,63}",
    refused_keywords=frozenset(_BEYOND_THE_BASICS.split()),
    references=False,
    type_lists=False,
    type_beside_union=False,
    only_text_enums=True,
)
"""The rules for `Codec.learn` to fall back on, when a server refuses a schema."""
