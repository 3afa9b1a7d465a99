"""The generateContent API, as the developer API and Vertex both speak it."""

import re
from typing import Any

from agentloop.errors import BadRequestError, ConfigurationError, ProviderError, ResponseInvalid
from agentloop.provider import ModelRequest, StopReason, ToolSchema, Usage
from agentloop.transcript import Message, Origin
from agentloop.wire import Codec, Decoded, Items, Json, Target, schema_in_prompt
from agentloop.wire.refusals import Refusals
from agentloop.wire.text_calls import CALL_IN_TEXT, with_call_in_text_failed
from agentloop_gemini import contents, hosted
from agentloop_gemini.failures import classify
from agentloop_gemini.models import traits_of
from agentloop_gemini.refusals import BLAMES_REPLAY, MODEST_MAX_TOKENS, Feature
from agentloop_gemini.replies import CONTINUATION, joined_text, read_reply
from agentloop_gemini.schemas import BASIC_SCHEMAS, SCHEMAS, fitted
from agentloop_gemini.stream import GeminiStream
from agentloop_gemini.usage import read_usage

MAX_STOP_SEQUENCES = 5  # Vertex takes more


class GeminiCodec(Codec):
    """One model, on the developer API or, with `vertex`, on Vertex."""

    history_field = "contents"
    call_id = re.compile(r"[A-Za-z0-9_-]{1,64}")
    media, schemas = contents.MEDIA, SCHEMAS

    def __init__(self, model: str, *, vertex: bool = False) -> None:
        super().__init__(model)
        # One service does not take the other's signatures.
        self.api = "vertex-generate-content" if vertex else "generate-content"
        self._vertex, self._traits = vertex, traits_of(model)
        self._refused = Refusals(effort=Feature.EFFORT, replay=BLAMES_REPLAY)

    def _has(self, feature: Feature, since: float = 0) -> bool:
        return self._traits.version >= since and feature not in self._refused.features

    def adapt(self, request: ModelRequest) -> ModelRequest:
        """Withdraw the hosted tools that `tool_choice` forbids, and place the output schema."""
        if request.tool_choice == "none" and request.hosted_tools:
            request = request.model_copy(update={"hosted_tools": ()})
        has_tools = request.tools or request.hosted_tools
        native = self._has(Feature.SCHEMA_MODE, since=3 if has_tools else 1.5)
        if native and not self._traits.draws and request.tool_choice != "required":
            return request
        return schema_in_prompt(request)

    def target(self, request: ModelRequest, settings: Any, stream: bool) -> Target:
        """The method follows the model's name in the endpoint's URL."""
        if stream:
            return Target(":streamGenerateContent", {"alt": "sse"}, streamed=True)
        return Target(":generateContent")

    def encode_settings(self, request: ModelRequest, stream: bool) -> Json:
        """Every field but `contents` and `tools`."""
        if request.parallel_tool_calls is False:
            self.ignore("parallel_tool_calls")
        if request.cache is False:
            self.ignore("cache=False", "caches every prompt")
        has_system = request.system and self._has(Feature.SYSTEM)
        return _given(
            systemInstruction={"parts": [{"text": request.system}]} if has_system else None,
            generationConfig=self._generation_config(request),
            toolConfig=self._tool_config(request),
            continuationToken=self._continuation(request),
        )

    def _generation_config(self, request: ModelRequest) -> Json:
        if len(request.stop_sequences) > MAX_STOP_SEQUENCES and not self._vertex:
            raise ConfigurationError(f"Gemini takes up to {MAX_STOP_SEQUENCES} stop_sequences.")
        if request.temperature is not None and not self._has(Feature.TEMPERATURE):
            self.ignore("temperature")
        output, draws = request.output_schema, self._traits.draws and self._has(Feature.MODALITIES)
        return _given(
            maxOutputTokens=self._max_tokens(request),
            temperature=request.temperature if self._has(Feature.TEMPERATURE) else None,
            stopSequences=list(request.stop_sequences),
            thinkingConfig=self._thinking(request.reasoning_effort),
            responseMimeType=output and "application/json",
            responseJsonSchema=output and fitted(output.json_schema),
            responseModalities=["TEXT", "IMAGE"] if draws else None,
        )

    def _max_tokens(self, request: ModelRequest) -> int | None:
        return request.max_tokens and min(request.max_tokens, self._refused.max_tokens)

    def _effort_fields(self, effort: str | None) -> Json | None:
        known = effort and effort not in self._refused.efforts
        return self._traits.thinking(effort) if effort and known else None

    def _thinking(self, effort: str | None) -> Json:
        fields = self._effort_fields(effort)
        if effort and not fields:
            self.ignore(f"reasoning_effort={effort!r}")
        thinks = effort != "none" if fields else self._traits.thinks
        shown = {"includeThoughts": True} if thinks and self._has(Feature.THOUGHTS) else {}
        return {**(fields or {}), **shown}

    def _tool_config(self, request: ModelRequest) -> Json:
        mode = None
        if request.tool_choice == "required":
            if not request.tools:
                raise ConfigurationError('On Gemini, tool_choice="required" needs a tool of yours.')
            mode = "ANY"
        elif request.tools and request.tool_choice == "none":
            mode = "NONE"
        elif self._has(Feature.STRICT_TOOLS, 2.5) and any(tool.strict for tool in request.tools):
            mode = "VALIDATED"
        # Hosted tools beside functions need this. Alone, they only show their calls with it.
        wanted = request.hosted_tools and (request.tools or not self._vertex)
        shows_calls = wanted and self._has(Feature.SERVER_CALLS, since=3)
        return _given(
            functionCallingConfig=_given(mode=mode),
            includeServerSideToolInvocations=True if shows_calls else None,
        )

    def _continuation(self, request: ModelRequest) -> Any:
        """A turn that the server broke off goes on from its token, under the same request."""
        if request.messages and (last := request.messages[-1]).stop_reason is StopReason.PAUSED:
            origin = last.intact_origin()
            if origin and self._is_own(origin) and self.can_replay(origin):
                return origin.state.get(CONTINUATION)
        return None

    def _is_own(self, origin: Origin) -> bool:
        return (origin.api, origin.model) == (self.api, self.model)

    def encode_tools(self, request: ModelRequest) -> Items:
        """One entry for all functions, and one for each hosted tool."""
        functions = [_declaration(tool) for tool in request.tools]
        entries = [hosted.declaration(tool, self._vertex) for tool in request.hosted_tools]
        return [{"functionDeclarations": functions}, *entries] if functions else entries

    def encode_preamble(self, request: ModelRequest) -> Items:
        """The system prompt, for a model that takes it only as the user's words."""
        if request.system and not self._has(Feature.SYSTEM):
            return [{"role": "user", "parts": [{"text": request.system}]}]
        return ()

    def encode_message(self, message: Message) -> Items:
        """The turns for a message, from its parts."""
        if message.role == "assistant":
            return self._as_taken([contents.model_turn(message)])
        media_in_results = self._has(Feature.MEDIA_IN_RESULTS, since=3)
        return self._as_taken(contents.user_turns(message, media_in_results))

    def can_replay(self, origin: Origin) -> bool:
        """Not a turn that was refused, or one with a call that the server never saw."""
        return self._refused.can_replay(origin) and not origin.state.get(CALL_IN_TEXT)

    def replay(self, origin: Origin) -> Items:
        """One turn, also if it took several replies. The server holds an unfinished one."""
        parts = list(joined_text(part for turn in origin.raw for part in turn["parts"]))
        if origin.state.get(CONTINUATION) or not parts:
            return ()
        return self._as_taken([{"role": "model", "parts": parts}])

    def _as_taken(self, turns: list[Json]) -> Items:
        return turns if self._has(Feature.CALL_IDS) else list(map(contents.without_ids, turns))

    def decode(self, reply: Any, request: ModelRequest) -> Decoded:
        """Read a reply. A gateway that drops `alt=sse` gives a stream's events as one list."""
        if isinstance(reply, list):
            stream = self.stream_decoder()
            for event in reply:
                stream.feed(event)
            if (reply := stream.reply()) is None:
                raise ResponseInvalid("The stream stopped before the reply was complete.")
        if reply.get("error"):
            raise self.error(reply)
        decoded = read_reply(reply, request, self.model)
        if decoded.stop_reason is StopReason.END_TURN:
            return with_call_in_text_failed(decoded, request)
        return decoded

    def usage(self, reply: Any) -> Usage | None:
        """The usage of a reply that gave no answer."""
        return read_usage(reply, self.model) if reply.get("usageMetadata") else None

    def stream_decoder(self) -> GeminiStream:
        """A decoder for one stream."""
        return GeminiStream(self.model)

    def error(self, body: Any, status: int | None = None) -> ProviderError:
        """Classify a failure."""
        return classify(body, status)

    def learn(self, error: ProviderError, request: ModelRequest) -> bool:
        """Give up what the refusal blames, if that was our choice."""
        if not isinstance(error, BadRequestError):
            return False
        words, refused, request = str(error), self._refused, self.adapt(request)
        if limit := re.search(r"payload size exceeds the limit: (\d+)", words):
            was = self.media.max_request_bytes
            self.media = self.media._replace(max_request_bytes=min(was, int(limit[1])))
            return self.media.max_request_bytes < was and _has_media_of_tools(request)
        if "enable tool_config.include_server_side" in words and self._traits.version < 3:
            self._traits = self._traits._replace(version=3)  # Google reroutes retired names
            return True
        origins = [m.origin for m in request.messages if m.origin and self._is_own(m.origin)]
        learned = (
            refused.learn_max_tokens(error, self._max_tokens(request), MODEST_MAX_TOKENS)
            or refused.learn_turns(error, origins)
            or refused.learn_feature(error, self._features(request), request.reasoning_effort)
        )
        self.schemas = self.schemas if self._has(Feature.RICH_SCHEMAS) else BASIC_SCHEMAS
        return learned

    def _features(self, request: ModelRequest) -> set[Feature]:
        """Those that a request uses."""
        config, tool_config = self._generation_config(request), self._tool_config(request)
        used = {
            Feature.CALL_IDS: any(message.tool_calls for message in request.messages),
            Feature.SERVER_CALLS: "includeServerSideToolInvocations" in tool_config,
            Feature.MEDIA_IN_RESULTS: self._traits.version >= 3 and _has_media_of_tools(request),
            Feature.SYSTEM: request.system,
            Feature.MODALITIES: "responseModalities" in config,
            Feature.EFFORT: self._effort_fields(request.reasoning_effort),
            Feature.THOUGHTS: "includeThoughts" in config.get("thinkingConfig", ()),
            Feature.TEMPERATURE: "temperature" in config,
            Feature.STRICT_TOOLS: tool_config.get("functionCallingConfig") == {"mode": "VALIDATED"},
            Feature.SCHEMA_MODE: request.output_schema,
            Feature.RICH_SCHEMAS: request.tools,
        }
        return {feature for feature, is_used in used.items() if is_used}


def _declaration(tool: ToolSchema) -> Json:
    return _given(
        name=contents.wire_name(tool.name),
        description=tool.description or None,
        parametersJsonSchema=fitted(tool.parameters),
    )


def _has_media_of_tools(request: ModelRequest) -> bool:
    return any(result.media for message in request.messages for result in message.tool_results)


def _given(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value not in (None, {}, [])}
