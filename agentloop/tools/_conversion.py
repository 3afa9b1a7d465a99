"""Converts values that a model wrote in the wrong JSON type, where a schema names the right one.

Only a value that breaks the schema is touched. So text stays text wherever text is allowed.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

from pydantic_core import SchemaValidator, core_schema, from_json, to_json

_CONTAINERS = {"array": list, "object": dict}
_INTEGER = SchemaValidator(core_schema.int_schema())
_SCALARS = {
    "integer": [_INTEGER],
    "number": [_INTEGER, SchemaValidator(core_schema.float_schema(allow_inf_nan=False))],
    "boolean": [SchemaValidator(core_schema.bool_schema())],
}
_TYPE_NAMES = {int: "integer", float: "number", bool: "boolean"}


def converted(validator: Any, value: Any, *, scalars: bool = True) -> Any:
    """A copy of `value` that fits the validator's schema as far as conversion can make it.

    JSON text becomes the list or object that is wanted, and a null that an optional property
    cannot take counts as leaving it out. With `scalars`, numbers and booleans are converted as
    pydantic does it for a signature.
    """
    holder = [from_json(to_json(value))]
    for error in validator.iter_errors(value):
        path: list[Any] = [0, *error.path]
        *steps, key = path
        # The value is gone if an earlier error in the same place has removed it.
        with suppress(LookupError):
            parent: Any = holder
            for step in steps:
                parent = parent[step]
            if parent[key] is None and ("properties", key) in pairwise(error.schema_path):
                del parent[key]  # if it is required, the check that follows says so
            else:
                parent[key] = _replacement(validator, error, parent[key], scalars)
    return holder[0]


def _replacement(validator: Any, error: Any, value: Any, scalars: bool) -> Any:
    """The first reading of `value` that satisfies the subschema which it broke, or else itself."""
    if error.validator in ("anyOf", "oneOf"):
        for member in _promising_members(error):
            inner = validator.evolve(schema=member)
            if inner.is_valid(reading := converted(inner, value, scalars=scalars)):
                return reading
        return value
    inner = validator.evolve(schema=error.schema)
    for kind in _wanted_types(error):
        if kind in _CONTAINERS and isinstance(value, str):
            with suppress(ValueError):
                if isinstance(decoded := from_json(value, allow_inf_nan=False), _CONTAINERS[kind]):
                    return converted(inner, decoded, scalars=scalars)
        elif scalars or error.validator != "type":
            for reading in _scalar_readings(kind, value):
                if error.validator == "type" or inner.is_valid(reading):
                    return reading
    return value


def _promising_members(error: Any) -> list[Any]:
    """The members of a union, without those whose tag says that another one is meant."""
    is_other: dict[int, bool] = defaultdict(bool)
    for cause in error.context:
        if cause.validator in ("const", "enum") and cause.path and not _wanted_types(cause):
            is_other[cause.relative_schema_path[0]] |= cause.instance is not None
    return [member for place, member in enumerate(error.validator_value) if not is_other[place]]


def _wanted_types(error: Any) -> list[str]:
    rule = error.validator_value
    if error.validator == "type":
        return [rule] if isinstance(rule, str) else list(rule)
    if error.validator in ("enum", "const"):
        kinds = dict.fromkeys(map(type, rule if error.validator == "enum" else [rule]))
        return [_TYPE_NAMES[kind] for kind in kinds if kind in _TYPE_NAMES]
    return []


def _scalar_readings(kind: str, value: Any) -> Iterator[Any]:
    if not isinstance(value, bool):  # pydantic would read true as 1
        for reader in _SCALARS.get(kind, ()):
            with suppress(ValueError):
                yield reader.validate_python(value)
