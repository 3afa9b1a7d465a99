"""What the Responses and Chat Completions codecs decide alike."""

import re
from collections.abc import Collection, Mapping
from hashlib import sha256
from typing import Any

from pydantic_core import to_json

from agentloop.errors import (
    BadRequestError,
    ConfigurationError,
    ContextLengthExceeded,
    ProviderError,
    ProviderUnavailable,
)
from agentloop.provider import HostedTool, ModelRequest, ReasoningEffort, StopReason, ToolChoice
from agentloop.transcript import (
    MediaPart,
    Message,
    Origin,
    TextPart,
    ToolCallPart,
    ToolResultPart,
)
from agentloop.wire import Codec, Decoded, Json, SystemPrompts, schema_in_prompt
from agentloop.wire.text_calls import CALL_IN_TEXT, with_call_in_text_failed
from agentloop.wire.truncation import check_prompt
from agentloop_openai.failures import classify
from agentloop_openai.models import model_named
from agentloop_openai.quirks import BASIC_SCHEMAS, Quirks
from agentloop_openai.refusals import likely_quirks

_CACHE_SECONDS = 30 * 60
_PLACE = ("city", "region", "country", "timezone")
_TEMPLATE_FAULT = r"template|jinja|schema conversion|must alternate"
_BLAMES_OUTPUT = r"response.format|text\.format|json_schema|structured output|json mode"
_BLAMES_SCHEMA = (
    r"schema|grammar|function_declarations|tools\b.{0,40}\b(parameters|strict)\b|\bstrict['\"`]"
)


class OpenAIStyleCodec(Codec):
    """One of OpenAI's APIs, for one model on one kind of server.

    Attributes:
        traits: What the model's name says about it.
        quirks: What is known of the server so far.
    """

    def __init__(self, model: str, quirks: Quirks) -> None:
        super().__init__(model)
        self.traits = model_named(model)
        # The names of the tools and output types whose schemas were refused in a schema mode.
        self._not_strict: set[str] = set()
        self._prompted: set[str] = set()
        self.system_prompts = SystemPrompts()
        self.take(quirks)

    def take(self, quirks: Quirks) -> None:
        """Encode by these quirks from now on."""
        self.quirks, self.media = quirks, quirks.media
        self.schemas = quirks.schemas._replace(strict=quirks.strict)
        if quirks.call_id:
            self.call_id = re.compile(quirks.call_id)

    def adapt(self, request: ModelRequest) -> ModelRequest:
        """Put the output schema in the prompt, unless the server shows it to the model."""
        if request.output_schema is None:
            return request
        mode = "prompt" if request.output_schema.name in self._prompted else self.quirks.output
        if mode == "native":
            return request
        prompted = schema_in_prompt(request)
        if mode == "prompt" or request.tools or request.hosted_tools:
            return prompted
        return prompted.model_copy(update={"output_schema": request.output_schema})

    def can_replay(self, origin: Origin) -> bool:
        """A turn to which we added a call is rebuilt, so that its result has a call."""
        return not origin.state.get(CALL_IN_TEXT)

    def error(self, body: Any, status: int | None = None) -> ProviderError:
        """Classify by code and type, and else by status."""
        return classify(body, status)

    def learn(self, error: ProviderError, request: ModelRequest) -> bool:
        """Adopt the first of the likely quirks that is new."""
        # Servers answer 500 when a model's template or their grammar compiler refuses a request.
        if not isinstance(error, BadRequestError | ProviderUnavailable):
            return False
        words, adapted = str(error).lower(), self.adapt(request)
        if isinstance(error, ProviderUnavailable) and not re.search(_TEMPLATE_FAULT, words):
            return False
        sent = self.encode_settings(adapted, stream=True)
        for quirks in likely_quirks(error, request, sent, self.quirks):
            if quirks != self.quirks:
                self.take(quirks)
                return True
        return not isinstance(error, ContextLengthExceeded) and self._ease_schemas(words, adapted)

    def _ease_schemas(self, words: str, request: ModelRequest) -> bool:
        """Give up strict mode for the schemas at fault, then the schema mode or the finer rules."""
        output, blames_output = request.output_schema, re.search(_BLAMES_OUTPUT, words)
        if not (blames_output or re.search(_BLAMES_SCHEMA, words)):
            return False
        if output and (blames_output or not request.tools):
            if self.quirks.strict and "schema" in words and output.name not in self._not_strict:
                self._not_strict.add(output.name)
            else:
                self._prompted.add(output.name)
            return True
        named = [tool for tool in request.tools if f"'{tool.name.lower()}'" in words]
        strict = {tool.name for tool in named or request.tools if tool.strict} - self._not_strict
        if strict and self.quirks.strict:
            self._not_strict |= strict
            return True
        if request.tools and self.quirks.schemas != BASIC_SCHEMAS:
            self.take(self.quirks._replace(schemas=BASIC_SCHEMAS, strict=None))
            return True
        return False

    def tuning(self, request: ModelRequest) -> tuple[float | None, ReasoningEffort | None]:
        """The temperature and effort to send, without those that the model would refuse."""
        temperature, effort = request.temperature, request.reasoning_effort
        refused = self.quirks.refused
        if effort and self.traits.reasons is False:
            self.ignore("reasoning_effort", "does not reason")
            effort = None
        elif effort in self.traits.lacks_efforts or f"reasoning_effort={effort}" in refused:
            self.ignore("reasoning_effort", f"does not take {effort!r}")
            effort = None
        if request.tools and self.quirks.tools_need_no_effort:
            if effort not in (None, "none"):
                self.ignore("reasoning_effort", "cannot reason beside tools on this API")
            effort = "none"
        if temperature is not None and self.traits.reasons and effort != "none":
            self.ignore("temperature", "takes none while it reasons")
            temperature = None
        return temperature, effort

    def limit(self, request: ModelRequest, *names: str) -> Json:
        """The output limit, under the first of these names that the server has not refused."""
        quirks, allowance = self.quirks, request.max_tokens
        if not allowance or allowance >= quirks.no_limit_from:
            return {}
        for name in names:
            if name not in quirks.refused:
                return {name: min(allowance, quirks.max_tokens)}
        self.ignore("max_tokens")
        return {}

    def accepted(self, fields: Mapping[str, Any]) -> Json:
        """The fields without those that the server has refused."""
        refused = self.quirks.refused
        for option in ("temperature", "parallel_tool_calls"):
            if option in refused and option in fields:
                self.ignore(option)
        return {name: value for name, value in fields.items() if name not in refused}

    def cache_settings(self, request: ModelRequest) -> Json:
        """The fields that turn OpenAI's cache off, or that route like requests to one cache."""
        openai = self.quirks.openai_features and self.traits.is_openais
        fields: Json = {}
        if self._writes_only_at_breakpoints(request):
            fields["prompt_cache_options"] = {"mode": "explicit"}
        if request.cache is False:
            if not fields:
                self.ignore("cache", "is cached as its server sees fit")
        elif openai and (start := request.system or "".join(t.name for t in request.tools[:1])):
            # Only the very start counts, so that the key holds when later tools come and go.
            fields["prompt_cache_key"] = sha256(start.encode(errors="replace")).hexdigest()[:32]
        return fields

    def _writes_only_at_breakpoints(self, request: ModelRequest) -> bool:
        """A write costs a quarter extra, which a lone prompt would not earn back."""
        if not self._has_breakpoints() or "prompt_cache_options" in self.quirks.refused:
            return False
        if request.cache is not None:
            return not request.cache
        is_lone = len(request.messages) == 1 and not (request.tools or request.hosted_tools)
        can_mark = "prompt_cache_breakpoint" not in self.quirks.refused_in_history
        return is_lone and can_mark and bool(request.system)

    def system_content(self, request: ModelRequest, part_type: str) -> str | list[Json]:
        """The system prompt, with a breakpoint by which other conversations share its cache."""
        refused = "prompt_cache_breakpoint" in self.quirks.refused_in_history
        if request.cache is False or refused or not self._has_breakpoints():
            return request.system or ""
        is_repeated = self.system_prompts.is_repeated(request, _CACHE_SECONDS)
        if self._writes_only_at_breakpoints(request) and not is_repeated:
            return request.system or ""
        marker = {"prompt_cache_breakpoint": {"mode": "explicit"}}
        return [{"type": part_type, "text": request.system, **marker}]

    def _has_breakpoints(self) -> bool:
        return self.quirks.openai_features and self.traits.cache_breakpoints

    def tool_choice(self, request: ModelRequest) -> ToolChoice | None:
        """The choice to send. The APIs refuse one without tools."""
        if request.tools or request.hosted_tools:
            return request.tool_choice
        if request.tool_choice == "required":
            raise ConfigurationError('tool_choice="required" needs at least one tool.')
        return None

    def constrained(self, name: str, schema: Json, wanted: bool = True) -> tuple[Json, bool]:
        """The schema to send for a tool or output type, and whether it is strict."""
        strict = self.strict_form(schema) if wanted and name not in self._not_strict else None
        if strict is not None:
            return strict, True
        return _with_required_named(schema) if self.schemas == BASIC_SCHEMAS else schema, False

    def result_text(self, result: ToolResultPart) -> str:
        """These APIs have no flag for a failed call, so its text says so."""
        if result.is_error:
            return f"Error: {result.content}"
        return result.content or self.quirks.blank_result

    def checked(self, decoded: Decoded, reply: Json, request: ModelRequest) -> Decoded:
        """The reply, checked for a prompt that was cut and for a call written as text."""
        ollama, usage = reply.get("system_fingerprint") == "fp_ollama", decoded.usage
        if self.quirks.may_cut_prompt or (ollama and self.quirks.may_cut_prompt is None):
            state = check_prompt(request, usage.input_tokens, drops_messages=ollama)
            decoded = decoded._replace(state=state)
        if decoded.stop_reason in (StopReason.END_TURN, StopReason.UNKNOWN):
            return with_call_in_text_failed(decoded, request)
        return decoded


def _with_required_named(schema: Json) -> Json:
    """A basic schema, with each required property defined. Gemini refuses one that is not."""
    node = dict(schema)
    if "properties" in node:
        node["properties"] = {k: _with_required_named(v) for k, v in node["properties"].items()}
    elif node.get("required"):
        node["properties"] = {name: {} for name in node["required"]}
    if "items" in node:
        node["items"] = _with_required_named(node["items"])
    if "anyOf" in node:
        node["anyOf"] = [_with_required_named(member) for member in node["anyOf"]]
    return node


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


def said_in(message: Message) -> list[TextPart | MediaPart]:
    """The parts of a user's message that are not results."""
    return [p for p in message.content if isinstance(p, TextPart | MediaPart)]


def refuse_media(message: Message) -> None:
    """Raise `ConfigurationError` if an assistant's message holds media."""
    for part in message.content:
        if isinstance(part, MediaPart):
            raise ConfigurationError(
                f"This API takes no {part.type} in an assistant message: put it in a user message."
            )


def without(item: Json, names: Collection[str]) -> Json:
    """A copy of a history item, without these fields."""
    return {name: value for name, value in item.items() if name not in names}
