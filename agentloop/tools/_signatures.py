"""Turns a function's signature, or a JSON Schema, into a schema and a check of arguments."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic_core import to_json

from agentloop.errors import ConfigurationError, ToolError, describe
from agentloop.record import Json
from agentloop.tools._conversion import converted
from agentloop.tools._descriptions import SchemaWriter

MAX_LAYERS = 100
_MISSING = inspect.Parameter.empty


class Arguments(NamedTuple):
    """A tool's parameters. `check` returns the values to call it with, or raises `ToolError`."""

    schema: Json
    check: Callable[[Json], Json]


def layers(function: Any) -> list[Any]:
    """A callable, and then each one that it stands for as a partial or a decorator."""
    found = [function]
    while len(found) < MAX_LAYERS:
        outer = found[-1]
        inner = outer.func if isinstance(outer, partial) else getattr(outer, "__wrapped__", None)
        if inner is None:
            break
        found.append(inner)
    return found


def withheld(function: Callable[..., Any]) -> set[str]:
    """The parameters that are not the model's to set: `deps`, and those that a partial fixes."""
    partials = [layer for layer in layers(function) if isinstance(layer, partial)]
    return {"deps", *(name for layer in partials for name in layer.keywords)}


def from_signature(tool: str, function: Callable[..., Any], notes: dict[str, str]) -> Arguments:
    """Describe and check the parameters of `function`, other than `deps`."""
    fixed = withheld(function)
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in fixed]
    if parameters and parameters[0].name == "self" and parameters[0].annotation is _MISSING:
        raise ConfigurationError(f"The tool {tool} is a method: take it from an instance.")
    try:
        model, schema = _model(function, parameters, notes)
    except Exception:
        for parameter in parameters:  # pydantic does not say which of them is at fault
            _check_parameter(tool, function, parameter)
        raise
    names = [parameter.name for parameter in parameters]

    def check(arguments: Json) -> Json:
        if not names and arguments.keys() == {""}:  # how some models write "no arguments"
            return {}
        try:
            return _keywords(model, names, arguments)
        except ValidationError as error:
            refused = {problem["loc"][0] for problem in error.errors() if problem["loc"]}
        # A parameter's own validator may take what its schema does not, so the others stay.
        accepted = {name: value for name, value in arguments.items() if name not in refused}
        rest = {name: value for name, value in arguments.items() if name in refused}
        try:
            return _keywords(model, names, accepted | decoded(schema, rest))
        except ValidationError as error:
            raise ToolError(f"Invalid arguments: {describe(error)}") from None

    return Arguments(schema, check)


def _check_parameter(tool: str, function: Callable[..., Any], parameter: inspect.Parameter) -> None:
    try:
        _model(function, [parameter], {})
    except Exception as error:
        reason = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        raise ConfigurationError(
            f"The tool {tool} cannot offer its parameter {parameter.name!r}: {reason}. "
            "Use named parameters of JSON-like types, dataclasses or pydantic models, "
            "defined at module level; pass other objects as `deps`."
        ) from None


def decoded(schema: Json, value: Any) -> Any:
    """A value that pydantic refused, with the conversions that pydantic lacks."""
    # jsonschema takes longer to import than all of agentloop, and few programs need it.
    from agentloop.tools._schemas import validator_of

    return converted(validator_of(schema), value, scalars=False)


def _keywords(model: type[BaseModel], names: list[str], arguments: Json) -> Json:
    # Going through JSON gives the tool its own copy, and lets strict types accept text.
    checked = model.__pydantic_validator__.validate_json(to_json(arguments))
    values = dict(zip(names, vars(checked).values(), strict=True))
    for name, value in values.items():
        if type(value) in (int, float) and isinstance(arguments.get(name), bool):
            raise ToolError(f"Invalid arguments: {name}: Input should be a number")
        if isinstance(value, Iterator):  # pydantic would check its items only when read
            values[name] = list(value)
    return values


def _model(
    function: Callable[..., Any], parameters: list[inspect.Parameter], notes: dict[str, str]
) -> tuple[type[BaseModel], Json]:
    # Fields get numbered names, because a parameter's own may be one that pydantic reserves.
    fields: Json = {}
    for number, parameter in enumerate(parameters):
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"it is {parameter.kind.description}")
        note: Json = {"description": notes[parameter.name]} if parameter.name in notes else {}
        hint = resolve(function, parameter.annotation, include_extras=True)
        default = ... if parameter.default is _MISSING else parameter.default
        fields[f"p{number}"] = (Annotated[hint, Field(alias=parameter.name, **note)], default)
    model = create_model(
        "Arguments", __config__=ConfigDict(extra="forbid", allow_inf_nan=False), **fields
    )
    if model.__class_vars__:
        raise TypeError("it is Final or a ClassVar")
    schema = model.model_json_schema(schema_generator=SchemaWriter)
    del schema["title"]
    return model, schema


def resolve(function: Callable[..., Any], annotation: Any, *, include_extras: bool = False) -> Any:
    """One annotation of a function as a type. The function's others need not be importable."""
    if annotation is _MISSING:
        return Any
    source, closure = layers(function)[-1], {}
    source = source if inspect.isroutine(source) else type(source).__call__
    if getattr(source, "__closure__", None):
        with suppress(ValueError):
            closure = dict(inspect.getclosurevars(source).nonlocals)
    holder = SimpleNamespace(__annotations__={"hint": annotation})
    scope = getattr(source, "__globals__", {})
    return get_type_hints(holder, scope, closure, include_extras=include_extras)["hint"]


def from_schema(tool: str, schema: Json) -> Arguments:
    """Check arguments against an explicit JSON Schema. Nothing is ever fetched."""
    from agentloop.tools._schemas import checked_validator, problems_of  # slow to import

    validator = checked_validator(schema, f"The parameters of the tool {tool}")

    def check(arguments: Json) -> Json:
        keywords: Json = converted(validator, arguments)
        if problems := problems_of(validator, keywords):
            raise ToolError(f"Invalid arguments: {problems}")
        return keywords

    return Arguments(schema, check)
