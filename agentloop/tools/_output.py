"""Typed results: the schema that the model is given, and the check of its answer."""

import inspect
import json
import re
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any, NamedTuple

from pydantic import PydanticUserError, TypeAdapter, ValidationError, create_model
from pydantic_core import from_json, to_json

from agentloop.errors import ConfigurationError, OutputInvalid, describe
from agentloop.provider import ModelRequest, OutputSchema
from agentloop.record import Json
from agentloop.tools._answers import find_answer
from agentloop.tools._conversion import converted
from agentloop.tools._descriptions import SchemaWriter
from agentloop.tools._signatures import decoded
from agentloop.tools._tool import Tool
from agentloop.transcript import Message

CORRECTION = "That answer does not fit the schema:"
"""How the message begins that sends a wrong answer back."""

_VALUE = "#/properties/value"


class OutputSpec(NamedTuple):
    """What a run's answer must be.

    Attributes:
        check: Takes a reply's text and the validation context. It may raise `OutputInvalid`.
        wrapped: The model is asked for an object, with the answer as its "value".
        context: What pydantic's validators get as `info.context`.
    """

    schema: OutputSchema
    check: Callable[..., Any]
    wrapped: bool = False
    context: Any = None

    def parse(self, answer: Message) -> Any:
        """Read an answer. What a model says before it searches is no part of it."""
        hosted = [place for place, part in enumerate(answer.content) if part.type == "hosted_tool"]
        closing = answer.content[max(hosted, default=0) :]
        text = "".join(part.text for part in closing if part.type == "text")
        return self.check(text if text.strip() else answer.text, self.context)


def output_spec(output_type: Any, context: Any = None) -> OutputSpec:
    """The spec for a type that pydantic can validate, or for a JSON Schema given as a dict."""
    if isinstance(output_type, dict):
        return _from_schema(output_type)
    if isinstance(output_type, list):
        raise ConfigurationError("output_type cannot be a list. For a choice, write A | B.")
    if inspect.isroutine(output_type) or isinstance(output_type, partial | Tool):
        # pydantic would call it to validate, with no guard, and again on each resume.
        raise ConfigurationError(
            "output_type cannot be a function. To end a run on its value, make it a "
            "tool(ends_run=True)."
        )
    build = _from_type if isinstance(output_type, Hashable) else _from_type.__wrapped__
    try:
        return build(output_type)._replace(context=context)
    except PydanticUserError as error:
        reason = error.message.partition(". ")[0]
        raise ConfigurationError(f"{output_type!r} cannot be an output_type: {reason}.") from None


def saved_output_spec(schema: Json, wrapped: bool) -> OutputSpec:
    """The spec again, from what a transcript keeps of it. Its answer is plain data."""
    spec = _from_schema(schema)
    if not wrapped:
        return spec
    return spec._replace(check=lambda text, context: spec.check(text)["value"], wrapped=True)


@lru_cache(maxsize=64)
def _from_type(output_type: Any) -> OutputSpec:
    adapter = TypeAdapter(output_type)
    schema = adapter.json_schema(schema_generator=SchemaWriter)
    if wrapped := schema.get("type") != "object":  # the APIs want an object at the root
        adapter = TypeAdapter(create_model("Answer", value=(output_type, ...)))
        schema = adapter.json_schema(schema_generator=SchemaWriter)

    def validate(text: str, context: Any) -> Any:
        try:
            answer = adapter.validate_json(text, context=context)
        except ValidationError:
            try:
                mended = to_json(decoded(schema, _loaded(text)))
                answer = adapter.validate_json(mended, context=context)
            except ValidationError as error:
                raise OutputInvalid(describe(error)) from None
        return answer.value if wrapped else answer

    return _spec(schema, validate, wrapped)


def _from_schema(schema: Json) -> OutputSpec:
    from agentloop.tools._schemas import checked_validator, problems_of  # slow to import

    if "properties" in schema and "type" not in schema:
        schema = {"type": "object", **schema}
    validator = checked_validator(schema, "The output schema")
    wrapped = schema.get("type") != "object"

    def validate(text: str, context: Any) -> Any:
        answer = _loaded(text)
        if wrapped and not (isinstance(answer, dict) and answer.keys() == {"value"}):
            raise OutputInvalid('It must be an object whose only property is "value".')
        answer = converted(validator, answer["value"] if wrapped else answer)
        if problems := problems_of(validator, answer):
            raise OutputInvalid(problems)
        return answer

    return _spec(_in_object(schema) if wrapped else schema, validate, wrapped)


def _loaded(text: str) -> Any:
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise OutputInvalid(f"Invalid JSON: {error}") from None


def _in_object(schema: Json) -> Json:
    """A schema for an object whose one property, "value", fits `schema`."""
    at_root = ("$schema", "$id", "$defs", "definitions", "title")

    def moved(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(moved, node))
        if not isinstance(node, dict):
            return node
        copy = {name: moved(value) for name, value in node.items()}
        if isinstance(reference := node.get("$ref"), str):
            copy["$ref"] = re.sub(r"^#(?=$|/(?!\$defs/|definitions/))", _VALUE, reference)
        return copy

    inner = moved(schema)
    outer = {name: inner.pop(name) for name in at_root if name in inner}
    shape = {"properties": {"value": inner}, "required": ["value"], "additionalProperties": False}
    return {**outer, "type": "object", **shape}


def _spec(schema: Json, validate: Callable[[str, Any], Any], wrapped: bool) -> OutputSpec:
    def validate_either(text: str, context: Any) -> Any:
        """A model that is not held to the schema often leaves out the object that we added."""
        try:
            return validate(text, context)
        except OutputInvalid:
            given = _loaded(text)
            if isinstance(given, dict) and given.keys() == {"value"}:
                raise
        return validate(f'{{"value": {text}}}', context)

    def check(text: str, context: Any = None) -> Any:
        read = validate_either if wrapped else validate
        return find_answer(text, schema, lambda candidate: read(candidate, context))

    name = re.sub(r"[^A-Za-z0-9_-]", "_", schema.get("title") or "Answer")[:64]
    return OutputSpec(OutputSchema(name=name, json_schema=schema), check, wrapped)


def schema_in_prompt(request: ModelRequest) -> ModelRequest:
    """Ask for the output schema in the system prompt, for a model that has no schema mode."""
    if request.output_schema is None:
        return request

    wish = (
        "When you give your final answer, write one JSON object and nothing else. It must fit "
        f"this JSON Schema:\n{json.dumps(request.output_schema.json_schema, ensure_ascii=False)}"
    )
    system = f"{request.system}\n\n{wish}" if request.system else wish
    return request.model_copy(update={"system": system, "output_schema": None})
