"""Checks values against a JSON Schema, in whichever draft and regex dialect it is written."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from fractions import Fraction
from functools import cache, lru_cache
from itertools import islice
from math import isfinite
from typing import Any

from jsonschema import (
    Draft4Validator,
    Draft7Validator,
    Draft202012Validator,
    ValidationError,
    validators,
)
from jsonschema.exceptions import best_match
from pydantic_core import SchemaError, SchemaValidator, core_schema
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

from agentloop.errors import ConfigurationError
from agentloop.record import Json

# jsonschema makes its validator classes at run time, so they have no static type.
Validator = Any


def checked_validator(schema: Json, subject: str) -> Validator:
    """A validator for a schema that a user wrote. Nothing is ever fetched."""
    draft = _draft_of(schema, subject)
    root = specification_with(draft.META_SCHEMA["$schema"]).create_resource(schema)
    try:
        _check_subschemas(root, Registry().resolver_with_root(root))
    except Unresolvable as error:
        raise ConfigurationError(
            f"{subject}: the $ref {error.ref!r} is not in the schema, and none is ever fetched."
        ) from None
    except re.error as error:
        raise ConfigurationError(
            f"{subject}: the pattern {error.pattern!r} cannot be checked ({error.msg})."
        ) from None
    return validator_of(schema, draft)


def validator_of(schema: Json, draft: Any = Draft202012Validator) -> Validator:
    """A validator for a schema that is known to be valid."""
    # On a reference back to the root, `$schema` would switch to jsonschema's own class.
    undeclared = {name: value for name, value in schema.items() if name != "$schema"}
    return _extended(draft)(undeclared, registry=Registry())


def problems_of(validator: Validator, value: object) -> str:
    """Says how a value breaks the schema, or gives "" if it does not."""
    found = islice(validator.iter_errors(value), 10)
    return "; ".join(f"{error.json_path}: {error.message[:300]}" for error in found)


def _draft_of(schema: Json, subject: str) -> Any:
    """The first draft in which the schema is valid. Generators omit or misstate theirs."""
    declared: Any = Draft202012Validator
    if isinstance(schema.get("$schema"), str):
        declared = validators.validator_for(schema, default=declared)
    for draft in (declared, Draft202012Validator, Draft7Validator, Draft4Validator):
        if draft(draft.META_SCHEMA).is_valid(schema):
            return draft
    error = best_match(declared(declared.META_SCHEMA).iter_errors(schema))
    raise ConfigurationError(
        f"{subject}: not a valid JSON Schema ({error.message} at {error.json_path})."
    )


def _check_subschemas(resource: Any, resolver: Any) -> None:
    """Raise now for a reference or a pattern that would fail on the first value."""
    if not isinstance(node := resource.contents, dict):
        return
    resolver = resolver.in_subresource(resource)
    if "$ref" in node:
        resolver.lookup(node["$ref"])
    if "pattern" in node:
        _matcher(node["pattern"])
    for pattern in node.get("patternProperties", ()):
        re.compile(pattern)  # jsonschema matches the names of properties with `re` alone
    for inner in resource.subresources():
        _check_subschemas(inner, resolver)


@cache
def _extended(draft: Any) -> Any:
    def nullable(keyword: str) -> Callable[..., Iterator[ValidationError]]:
        """OpenAPI allows null with a keyword of its own."""

        def check(validator: Validator, rule: Any, value: Any, schema: Json) -> Iterator[Any]:
            if not (value is None and schema.get("nullable") is True):
                yield from draft.VALIDATORS[keyword](validator, rule, value, schema)

        return check

    keywords = {name: nullable(name) for name in ("type", "enum")}
    keywords |= {"pattern": _pattern, "multipleOf": _multiple_of}
    # 5.0 is an integer to JSON Schema, but not to `range` or to Go: it has to be converted.
    types = draft.TYPE_CHECKER.redefine("integer", lambda _, value: type(value) is int)
    return validators.extend(draft, keywords, type_checker=types)  # type: ignore[no-untyped-call]


def _pattern(validator: Validator, pattern: str, value: Any, schema: Json) -> Iterator[Any]:
    if isinstance(value, str) and not _matcher(pattern)(value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _multiple_of(validator: Validator, step: float, value: Any, schema: Json) -> Iterator[Any]:
    """In decimal, as it was written: in binary, 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number"):
        is_finite = isinstance(value, int) or isfinite(value)
        if not is_finite or Fraction(str(value)) % Fraction(str(step)):
            yield ValidationError(f"{value!r} is not a multiple of {step}")


@lru_cache(maxsize=1024)
def _matcher(pattern: str) -> Callable[[str], object]:
    r"""Pydantic's engine reads Go's syntax, and JavaScript's `\p{L}`. Only `re` looks around."""
    pattern = re.sub(r"\\k<(\w+)>|\\.|\[\^\]|\(\?<(?=\w)", _respelled, pattern)
    with suppress(SchemaError):
        return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python
    return re.compile(pattern).search


def _respelled(found: re.Match[str]) -> str:
    """JavaScript's syntax that the two engines lack, or read otherwise."""
    if group := found[1]:
        return f"(?P={group})"
    return {"[^]": r"[\s\S]", "(?<": "(?P<", r"\<": "<", r"\>": ">"}.get(found[0], found[0])
