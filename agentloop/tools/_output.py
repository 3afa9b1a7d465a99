"""Typed results: the schema that the model is given, and the check of its answer."""

import json
import re
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic import PydanticUserError, TypeAdapter, ValidationError, create_model
from pydantic_core import from_json

from agentloop.errors import ConfigurationError, OutputInvalid, describe
from agentloop.provider import ModelRequest, OutputSchema
from agentloop.record import Json
from agentloop.tools._signatures import Untitled, schema_checker
from agentloop.transcript import Message

CORRECTION = "That answer does not fit the schema:"
"""How the message begins that sends a wrong answer back."""


class OutputSpec(NamedTuple):
    """What a run's answer must be. `check` takes JSON text, and may raise `OutputInvalid`."""

    schema: OutputSchema
    check: Callable[[str], Any]

    def parse(self, answer: Message) -> Any:
        """Read an answer. A model may speak before it searches, and put JSON in a code fence."""
        hosted = [place for place, part in enumerate(answer.content) if part.type == "hosted_tool"]
        closing = answer.content[max(hosted, default=0) :]
        text = "".join(part.text for part in closing if part.type == "text") or answer.text
        start, end = text.find("{"), text.rfind("}")
        in_list = text[:start].rstrip().endswith("[")
        return self.check(text[start : end + 1] if 0 <= start < end and not in_list else text)


def output_spec(output_type: Any) -> OutputSpec:
    """The spec for a type that pydantic can validate, or for a JSON Schema given as a dict."""
    if isinstance(output_type, dict):
        return _from_schema(output_type)
    build = _from_type if isinstance(output_type, Hashable) else _from_type.__wrapped__
    try:
        return build(output_type)
    except PydanticUserError as error:
        reason = error.message.partition(". ")[0]
        raise ConfigurationError(f"{output_type!r} cannot be an output_type: {reason}.") from None


@lru_cache(maxsize=64)
def _from_type(output_type: Any) -> OutputSpec:
    adapter = TypeAdapter(output_type)
    schema = adapter.json_schema(schema_generator=Untitled)
    if wrapped := schema.get("type") != "object":  # the APIs want an object at the root
        adapter = TypeAdapter(create_model("Answer", value=(output_type, ...)))
        schema = adapter.json_schema(schema_generator=Untitled)

    def check(text: str) -> Any:
        try:
            answer = adapter.validate_json(text)
        except ValidationError as error:
            raise OutputInvalid(describe(error)) from None
        return answer.value if wrapped else answer

    return OutputSpec(_named(schema), check)


def _from_schema(schema: Json) -> OutputSpec:
    validate = schema_checker(schema, "The output schema")
    if schema.get("type") != "object":
        raise ConfigurationError('The output schema needs "type": "object" at its root.')

    def check(text: str) -> Any:
        try:
            answer = from_json(text, allow_inf_nan=False)
        except ValueError as error:
            raise OutputInvalid(f"Invalid JSON: {error}") from None
        if problems := validate(answer):
            raise OutputInvalid(problems)
        return answer

    return OutputSpec(_named(schema), check)


def _named(schema: Json) -> OutputSchema:
    name = re.sub(r"[^A-Za-z0-9_-]", "_", schema.get("title") or "Answer")[:64]
    return OutputSchema(name=name, json_schema=schema)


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
