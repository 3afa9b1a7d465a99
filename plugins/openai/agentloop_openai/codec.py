"""What the Responses and Chat Completions codecs decide alike."""

import re
from collections.abc import Collection
from typing import Any

from pydantic_core import to_json

from agentloop.errors import ConfigurationError, ProviderError
from agentloop.provider import HostedTool, ModelRequest, ReasoningEffort, ToolChoice
from agentloop.transcript import (
    DocumentPart,
    ImagePart,
    Message,
    TextPart,
    ToolCallPart,
    ToolResultPart,
)
from agentloop.wire import Codec, Json, schema_in_prompt
from agentloop.wire.schemas import strict_schema
from agentloop_openai.failures import classify
from agentloop_openai.quirks import Quirks

_REASONS = re.compile(r"(gpt-[5-9]|o\d)(?!.*-chat)")
_NEVER_REASONS = re.compile(r"(ft:)?gpt-[34]")
_ALWAYS_REASONS = re.compile(r"gpt-6\.2-sol|o\d")
_PLACE = ("city", "region", "country", "timezone")


class OpenAIStyleCodec(Codec):
    """One of OpenAI's APIs, for one model on one kind of server.

    Attributes:
        reasons: Whether the model reasons, or None if its name does not tell.
    """

    def __init__(self, model: str, quirks: Quirks) -> None:
        super().__init__(model)
        self.quirks = quirks
        self.reasons = (
            True if _REASONS.match(model) else False if _NEVER_REASONS.match(model) else None
        )

    def adapt(self, request: ModelRequest) -> ModelRequest:
        """Put the output schema in the prompt, unless the server shows it to the model."""
        if request.output_schema is None or self.quirks.output == "native":
            return request
        prompted = schema_in_prompt(request)
        if self.quirks.output == "prompt" or request.tools or request.hosted_tools:
            return prompted
        return prompted.model_copy(update={"output_schema": request.output_schema})

    def error(self, body: Any, status: int | None = None) -> ProviderError:
        """Classify by code and type, and else by status."""
        return classify(body, status)

    def tuning(self, request: ModelRequest) -> tuple[float | None, ReasoningEffort | None]:
        """The temperature and effort to send, without those that the model would refuse."""
        temperature, effort = request.temperature, request.reasoning_effort
        if effort and self.reasons is False:
            self.ignore("reasoning_effort", "does not reason")
            effort = None
        elif effort == "none" and _ALWAYS_REASONS.match(self.model):
            self.ignore("reasoning_effort", "always reasons")
            effort = None
        if temperature is not None and self.reasons and effort != "none":
            self.ignore("temperature", "takes none while it reasons")
            temperature = None
        if request.cache is False:
            self.without_cache()
        return temperature, effort

    def without_cache(self) -> None:
        """Respond to `cache=False`."""
        self.ignore("cache", "is cached as its server sees fit")

    def tool_choice(self, request: ModelRequest) -> ToolChoice | None:
        """The choice to send. The APIs refuse one without tools."""
        if request.tools or request.hosted_tools:
            return request.tool_choice
        if request.tool_choice == "required":
            raise ConfigurationError('tool_choice="required" needs at least one tool.')
        return None

    def constrained(self, schema: Json, wanted: bool = True) -> tuple[Json, bool]:
        """The schema to send, and whether it is strict."""
        rules = self.quirks.strict
        strict = strict_schema(schema, rules) if wanted and rules else None
        return (schema, False) if strict is None else (strict, True)


def hosted_options(tool: HostedTool, known: Collection[str]) -> Json:
    """A hosted tool's options, or `ConfigurationError` if one is not among those `known`."""
    if unknown := sorted(tool.options.keys() - known):
        raise ConfigurationError(
            f"This provider's {tool.kind} has no option {' or '.join(unknown)} "
            f"(it has: {', '.join(known) or 'none'})."
        )
    return tool.options


def approximate(location: Json) -> Any:
    """A search's `location` option, as a `user_location`."""
    place = HostedTool(kind="web_search location", options=location)
    return {"type": "approximate", **hosted_options(place, _PLACE)}


def arguments_text(call: ToolCallPart, given: object = None) -> str:
    """The arguments as they were `given`, if those were a JSON object: servers parse them again."""
    if isinstance(given, str) and call.arguments:
        return given
    return to_json(call.arguments).decode()


def result_text(result: ToolResultPart) -> str:
    """These APIs have no flag for a failed call, so its text says so."""
    return f"Error: {result.content}" if result.is_error else result.content


def said_in(message: Message) -> list[TextPart | ImagePart | DocumentPart]:
    """The parts of a user's message that are not results."""
    return [p for p in message.content if p.type in ("text", "image", "document")]


def refuse_media(message: Message) -> None:
    """Raise `ConfigurationError` if an assistant's message holds media."""
    if any(part.type in ("image", "document") for part in message.content):
        raise ConfigurationError(
            "This API takes no image or document in an assistant message: put it in a user message."
        )
