"""Turns a function's signature, or a JSON Schema, into a schema and a check of arguments."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import from_json, to_json

from agentloop.errors import ConfigurationError, ToolError, describe
from agentloop.record import Json

MAX_LAYERS = 100

# Where each docstring style lists the parameters, whose descriptions go in the schema.
_PARAMETER_SECTION = (
    r"(?m)^(?:Args|Arguments|Parameters|Params):\n(?:[ \t].*\n|\n)*"
    r"|^:(?:param|type) .*\n(?:[ \t].*\n)*"
    r"|^Parameters\n-+\n(?:.+\n)*"
)


class Arguments(NamedTuple):
    """A tool's parameters. `check` returns the values to call it with, or raises `ToolError`."""

    schema: Json
    check: Callable[[Json], Json]


class Untitled(GenerateJsonSchema):
    """Leaves out the titles that only repeat a field's name, and cost tokens on each call."""

    def field_title_should_be_set(self, schema: object) -> bool:
        """Never."""
        return False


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


def read_docstring(function: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    """The description, and that of each parameter, in Google, NumPy or Sphinx style."""
    text = inspect.getdoc(layers(function)[-1]) or ""
    if "\n" not in text:
        return text, {}
    from docstring_parser import parse  # slow to import, and many tools have one line

    notes = {each.arg_name: each.description for each in parse(text).params if each.description}
    return re.sub(_PARAMETER_SECTION, "", f"{text}\n").strip() if notes else text, notes


def from_signature(tool: str, function: Callable[..., Any], notes: dict[str, str]) -> Arguments:
    """Describe and check the parameters of `function`, other than `deps`."""
    fixed = withheld(function)
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in fixed]
    try:
        model, schema = _model(function, parameters, notes)
    except Exception:
        for parameter in parameters:
            try:
                _model(function, [parameter], notes)
            except Exception as error:
                reason = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
                raise ConfigurationError(
                    f"The tool {tool} cannot offer its parameter {parameter.name!r}: {reason}. "
                    "Use named parameters of JSON-like types, dataclasses or pydantic models, "
                    "defined at module level; pass other objects as `deps`."
                ) from None
        raise
    names = [parameter.name for parameter in parameters]

    def check(arguments: Json) -> Json:
        # Going through JSON gives the tool its own copy, and lets strict types accept text.
        try:
            checked = model.__pydantic_validator__.validate_json(to_json(arguments))
            values = dict(zip(names, vars(checked).values(), strict=True))
            for name, value in values.items():
                if type(value) in (int, float) and isinstance(arguments.get(name), bool):
                    raise ToolError(f"Invalid arguments: {name}: Input should be a number")
                if isinstance(value, Iterator):  # pydantic would check its items only when read
                    values[name] = list(value)
        except ValidationError as error:
            raise ToolError(f"Invalid arguments: {describe(error)}") from None
        return values

    return Arguments(schema, check)


def _model(
    function: Callable[..., Any], parameters: list[inspect.Parameter], notes: dict[str, str]
) -> tuple[type[BaseModel], Json]:
    # Fields get numbered names, because a parameter's own may be one that pydantic reserves.
    fields: Json = {}
    for number, parameter in enumerate(parameters):
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"it is {parameter.kind.description}")
        note: Json = {"description": notes[parameter.name]} if parameter.name in notes else {}
        hint = Annotated[_hint(function, parameter), Field(alias=parameter.name, **note)]  # type: ignore[valid-type]
        default = ... if parameter.default is parameter.empty else parameter.default
        fields[f"p{number}"] = (hint, default)
    model = create_model(
        "Arguments", __config__=ConfigDict(extra="forbid", allow_inf_nan=False), **fields
    )
    if model.__class_vars__:
        raise TypeError("it is Final or a ClassVar")
    schema = model.model_json_schema(schema_generator=Untitled)
    del schema["title"]
    return model, schema


def _hint(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    """Resolve one annotation alone: those of `deps` and the result need not be importable."""
    if parameter.annotation is parameter.empty:
        return Any
    source, closure = layers(function)[-1], {}
    source = source if inspect.isroutine(source) else type(source).__call__
    if getattr(source, "__closure__", None):
        with suppress(ValueError):
            closure = dict(inspect.getclosurevars(source).nonlocals)
    holder = SimpleNamespace(__annotations__={"hint": parameter.annotation})
    scope = getattr(source, "__globals__", {})
    return get_type_hints(holder, scope, closure, include_extras=True)["hint"]


def from_schema(tool: str, schema: Json) -> Arguments:
    """Check arguments against an explicit JSON Schema. Nothing is ever fetched."""
    validate = schema_checker(schema, f"The parameters of the tool {tool}")

    def check(arguments: Json) -> Json:
        if problems := validate(arguments):
            raise ToolError(f"Invalid arguments: {problems}")
        return dict(from_json(to_json(arguments)))

    return Arguments(schema, check)


def schema_checker(schema: Json, subject: str) -> Callable[[object], str]:
    """A function that says how a value breaks `schema`, or gives "" if it does not."""
    # jsonschema takes longer to import than all of agentloop, and few programs need it.
    from jsonschema import Draft202012Validator, SchemaError, validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    def follow(resource: Any, resolver: Any) -> None:
        resolver = resolver.in_subresource(resource)
        if isinstance(resource.contents, dict) and "$ref" in resource.contents:
            resolver.lookup(resource.contents["$ref"])
        for inner in resource.subresources():
            follow(inner, resolver)

    kind = validators.validator_for(schema, default=Draft202012Validator)
    try:
        kind.check_schema(schema)
        root = DRAFT202012.detect(schema).create_resource(schema)
        follow(root, Registry().resolver_with_root(root))
    except SchemaError as error:
        reason = f"{error.message} at {error.json_path}"
        raise ConfigurationError(f"{subject}: not a valid JSON Schema ({reason}).") from None
    except Unresolvable as error:
        raise ConfigurationError(
            f"{subject}: the $ref {error.ref!r} is not in the schema, and none is ever fetched."
        ) from None
    validator = kind(schema, registry=Registry())

    def problems(value: Any) -> str:
        found = islice(validator.iter_errors(value), 10)
        return "; ".join(f"{error.json_path}: {error.message[:300]}" for error in found)

    return problems
