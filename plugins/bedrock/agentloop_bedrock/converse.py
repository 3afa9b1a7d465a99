"""The Converse API: what a request holds, and why."""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from agentloop.errors import BadRequestError, ConfigurationError, ProviderError
from agentloop.provider import HostedTool, ModelRequest, ToolSchema, Usage
from agentloop.transcript import Message, Origin
from agentloop.wire import (
    Codec,
    Decoded,
    Framing,
    Items,
    Json,
    SystemPrompts,
    Target,
    schema_in_prompt,
)
from agentloop.wire.refusals import Refusals
from agentloop.wire.schemas import PLAINEST, SchemaRules, StrictRules
from agentloop_bedrock import blocks, files, history, reasoning, replies
from agentloop_bedrock.failures import classify
from agentloop_bedrock.models import traits_of
from agentloop_bedrock.refusals import BLAMES_REASONING, BLAMES_REPLAY, MODEST_MAX_TOKENS, Feature
from agentloop_bedrock.stream import ConverseStream, EventFraming

MAX_STRICT_TOOLS = 20
MODEL_FIELDS = "additionalModelRequestFields"

_FORMATS = "date-time time date duration email hostname uri ipv4 ipv6 uuid"
_STRICT = StrictRules(
    keywords=("allOf", "default", "pattern"),
    values={"format": _FORMATS.split(), "minItems": (0, 1)},
    optional_properties=True,
)
# The traits that a model turns out to have, once it has refused a feature.
_WITHOUT: dict[Feature, Json] = {
    Feature.CACHING: {"cache_points": None},
    Feature.CONTENT_BESIDE_RESULTS: {"beside_results": ()},
    Feature.FILES_IN_RESULTS: {"in_results": ()},
    Feature.RESULT_STATUS: {"result_status": False},
    Feature.TEMPERATURE: {"temperature": False},
}


class _EndOfCachedTools(ToolSchema):
    """The last tool of a request that has no system prompt to put a cache point after."""


class ConverseCodec(Codec):
    """Converse, for one model.

    Args:
        model: A model's or an inference profile's id, or an ARN.
        base_model: The id of the model behind an ARN that does not name it.
        cache_ttl: How long a cache entry is kept: "5m" or "1h".

    Attributes:
        hosted_tools: The kinds that this model runs.
    """

    api = "converse"
    tools_field = "toolConfig.tools"
    # Converse also takes dots and colons, but Claude behind it does not.
    call_id = re.compile(r"[A-Za-z0-9_-]{1,64}")

    def __init__(self, model: str, *, base_model: str | None = None, cache_ttl: str = "5m") -> None:
        super().__init__(model)
        self._base_model, self._cache_ttl = base_model, cache_ttl
        self._system_prompts = SystemPrompts()
        self._traits = traits = traits_of(base_model or model)
        self._refused = Refusals(effort=Feature.EFFORT, replay=BLAMES_REPLAY)
        self._refused.max_tokens = traits.max_tokens
        self.hosted_tools = frozenset(dict(traits.system_tools))
        self.media = files.rules_for(traits)
        self.schemas = SchemaRules(
            strict=_STRICT if traits.structured else None,
            property_names=r"[A-Za-z0-9_.-]{1,64}",
            references=traits.is_claude,  # the templates of many other models drop `$defs`
        )

    def _uses(self, feature: Feature) -> bool:
        return feature not in self._refused.features

    def adapt(self, request: ModelRequest) -> ModelRequest:
        """Settle how a typed result is asked for, and repair what spans several messages."""
        if request.tool_choice == "none" and not self._traits.is_claude:
            # Converse has no such choice, and only Claude can be told in a field of its own.
            request = request.model_copy(update={"tools": (), "hosted_tools": ()})
        if request.output_schema and not self._native_schema(request):
            request = schema_in_prompt(request)
        messages, tools = request.messages, request.tools
        if not (request.tools or request.hosted_tools):
            messages = history.with_tools_as_text(messages)
        messages = history.with_distinct_document_names(messages)
        if self._cache_point(request):
            messages = history.with_earlier_entry_marked(messages)
            if tools and self._traits.cache_points == "anywhere" and not self._system(request):
                tools = (*tools[:-1], _EndOfCachedTools.model_construct(**dict(tools[-1])))
        messages = history.with_results_apart(messages, self._traits)
        return request.model_copy(update={"messages": messages, "tools": tools})

    def target(self, request: ModelRequest, settings: Any, stream: bool) -> Target:
        """The model and the mode are in the path. Some models stream only without tools."""
        streamed = stream and (self._uses(Feature.STREAMING) or not request.tools)
        operation = "converse-stream" if streamed else "converse"
        return Target(f"/model/{quote(self.model, safe='')}/{operation}", streamed=streamed)

    def encode_settings(self, request: ModelRequest, stream: bool) -> Json:
        """The fields that are set."""
        if request.parallel_tool_calls is False and request.tools:
            self.ignore("parallel_tool_calls")
        if request.cache and not self._cache_point(request):
            self.ignore("cache", "takes no cache points")
        model_fields = self._reasoning(request)
        if model_fields is None:
            reason = "does not support it, or not in this request"
            self.ignore(f'reasoning_effort="{request.reasoning_effort}"', reason)
        if request.tool_choice == "none" and (request.tools or request.hosted_tools):
            model_fields = {**(model_fields or {}), "tool_choice": {"type": "none"}}
        fields = {
            "system": self._system(request),
            "inferenceConfig": self._inference_config(request),
            "toolConfig": self._tool_choice(request),
            "outputConfig": self._output_config(request),
            MODEL_FIELDS: model_fields,
        }
        return {name: value for name, value in fields.items() if value}

    def _system(self, request: ModelRequest) -> list[Json]:
        if not (request.system and request.system.strip() and self._uses(Feature.SYSTEM_PROMPT)):
            return []
        # Its own point lets other conversations of the agent read the tools and system prompt.
        point = self._system_point(request)
        return [{"text": request.system}, point] if point else [{"text": request.system}]

    def encode_preamble(self, request: ModelRequest) -> Items:
        """For a model that takes no system prompt, that opens the user's first turn."""
        if self._uses(Feature.SYSTEM_PROMPT) or not (request.system or "").strip():
            return ()
        return [blocks.turn("user", [{"text": request.system}])]

    def _cache_point(self, request: ModelRequest) -> Json | None:
        """Writing the cache costs extra, so by default it waits for a sign of more calls."""
        likely = request.tools or request.hosted_tools or len(request.messages) > 1
        wanted = likely if request.cache is None else request.cache
        return self._point() if wanted and self._traits.cache_points else None

    def _system_point(self, request: ModelRequest) -> Json | None:
        lifetime = 3600 if self._cache_ttl == "1h" else 300
        likely = request.tools or self._system_prompts.is_repeated(request, lifetime)
        wanted = likely if request.cache is None else request.cache
        return self._point() if wanted and self._traits.cache_points else None

    def _point(self) -> Json:
        if self._cache_ttl != "5m" and not self._uses(Feature.CACHE_TTL):
            self.ignore("BEDROCK_CACHE_TTL")
        elif self._cache_ttl != "5m":
            return {"cachePoint": {"type": "default", "ttl": self._cache_ttl}}
        return {"cachePoint": {"type": "default"}}

    def _max_tokens(self, request: ModelRequest) -> int | None:
        return request.max_tokens and min(request.max_tokens, self._refused.max_tokens)

    def _inference_config(self, request: ModelRequest) -> Json:
        config: Json = {"maxTokens": limit} if (limit := self._max_tokens(request)) else {}
        if (temperature := request.temperature) is not None:
            if not self._traits.temperature:
                self.ignore("temperature")
            elif temperature > 1:
                self.ignore("temperature", "takes none above 1")
            elif "thinking" in (self._reasoning(request) or ()):
                self.ignore("temperature", "takes none while it thinks")
            else:
                config["temperature"] = temperature
        if request.stop_sequences:
            if not self._traits.stop_sequences:
                raise ConfigurationError(f"{self.model} takes no stop_sequences on Bedrock.")
            if not all(s.strip() if self._traits.is_claude else s for s in request.stop_sequences):
                raise ConfigurationError(f"{self.model} takes no blank stop sequence.")
            config["stopSequences"] = request.stop_sequences
        return config

    def _reasoning(self, request: ModelRequest) -> Json | None:
        """The fields for the request's effort, or None if that must be left out."""
        effort, traits = request.reasoning_effort, self._traits
        if effort is None:
            return {}
        if not traits.reasoning or effort not in set(traits.efforts) - self._refused.efforts:
            return None
        limit = self._max_tokens(request) or self._refused.max_tokens
        fields = reasoning.fields_for(traits.reasoning, effort, request, limit, self._is_replayed)
        # Two forms of one field would be merged into a third that the model does not know.
        theirs = request.extra_body.get(MODEL_FIELDS) or ()
        return fields and {name: value for name, value in fields.items() if name not in theirs}

    def _is_replayed(self, origin: Origin) -> bool:
        return (origin.api, origin.model) == (self.api, self.model) and self.can_replay(origin)

    def _tool_choice(self, request: ModelRequest) -> Json:
        """Not every model takes "auto", which is the default anyway."""
        if request.tool_choice != "required":
            return {}
        if not (request.tools or request.hosted_tools):
            raise ConfigurationError('tool_choice="required" needs at least one tool.')
        if not self._traits.forcible:
            raise ConfigurationError(
                f'{self.model} cannot be forced to call a tool. Leave out tool_choice="required" '
                "and ask for the call in the prompt; for a typed answer, use output_type."
            )
        return {"toolChoice": {"any": {}}}

    def _native_schema(self, request: ModelRequest) -> Json | None:
        """The grammar of a model other than Claude would leave it no way to call a tool."""
        if request.output_schema is None or not self._uses(Feature.SCHEMA_MODE):
            return None
        if (request.tools or request.hosted_tools) and not self._traits.is_claude:
            return None
        return self.strict_form(request.output_schema.json_schema)

    def _output_config(self, request: ModelRequest) -> Json:
        if not (request.output_schema and (schema := self._native_schema(request))):
            return {}
        named = {"name": request.output_schema.name, "schema": json.dumps(schema)}
        return {"textFormat": {"type": "json_schema", "structure": {"jsonSchema": named}}}

    def encode_tools(self, request: ModelRequest) -> Items:
        """Our tools, and then Amazon's."""
        tools: list[Json] = []
        strict_left = MAX_STRICT_TOOLS if self._uses(Feature.STRICT_TOOLS) else 0
        for tool in request.tools:
            strict = self.strict_form(tool.parameters) if tool.strict and strict_left else None
            spec: Json = {"name": tool.name, "inputSchema": {"json": strict or tool.parameters}}
            if tool.description.strip():
                spec["description"] = tool.description
            if strict:
                spec["strict"] = True
                strict_left -= 1
            tools.append({"toolSpec": spec})
            if isinstance(tool, _EndOfCachedTools):
                tools.append(self._point())
        return [*tools, *map(self._system_tool, request.hosted_tools)]

    def _system_tool(self, tool: HostedTool) -> Json:
        if tool.options:
            raise ConfigurationError(f"Bedrock's {tool.kind} has no option {min(tool.options)}.")
        return {"systemTool": {"name": dict(self._traits.system_tools)[tool.kind]}}

    def encode_message(self, message: Message) -> Items:
        """One turn, or several for a model that wants some blocks kept apart."""
        if message.role == "assistant":
            return self._assistant_turns(blocks.assistant_blocks(message))
        turns = blocks.user_turns(message, self._traits)
        if isinstance(message, history.EndOfCachedPrefix):
            return blocks.with_cache_point(turns, self._point(), self._traits)
        return turns

    def _assistant_turns(self, content: list[Json]) -> Items:
        if self._uses(Feature.TEXT_BESIDE_CALLS):
            return [blocks.turn("assistant", content)]
        return blocks.with_calls_apart(content)

    def can_replay(self, origin: Origin) -> bool:
        """Whether the API takes this turn from a client, as far as is known."""
        return self._refused.can_replay(origin) and not origin.state.get(replies.UNFIT_FOR_REPLAY)

    def replay(self, origin: Origin) -> Items:
        """The turn, with the reasoning that this model takes back."""
        content = [b for turn in origin.raw for b in turn["content"] if self._takes_back(b)]
        while content and "reasoningContent" in content[-1]:  # Claude refuses a turn that ends so
            content.pop()
        return self._assistant_turns(content) if content else []

    def _takes_back(self, block: Json) -> bool:
        if (thought := block.get("reasoningContent")) is None:
            return True
        signed = "redactedContent" in thought or "signature" in thought["reasoningText"]
        wanted = signed or self._traits.replays_unsigned
        return wanted and self._uses(Feature.REASONING_IN_HISTORY)

    def mark_last(self, items: Items, request: ModelRequest) -> Items:
        """Put a cache point at the end."""
        point = self._cache_point(request)
        return blocks.with_cache_point(items, point, self._traits) if point else items

    def decode(self, reply: Json, request: ModelRequest) -> Decoded:
        """Read a reply. It is priced as the model that a router chose, or that an ARN hides."""
        if "stopReason" not in reply and (reply.get("message") or reply.get("Message")):
            raise self.error(reply)
        decoded = replies.decode(reply, request, think_tags=not self._traits.is_claude)
        return decoded._replace(model=decoded.model or self._base_model)

    def usage(self, reply: Any) -> Usage | None:
        """What a reply that gave no answer has used."""
        return replies.read_usage(reply) if reply.get("usage") else None

    def framing(self, content_type: str, streamed: bool) -> Framing | None:
        """Streams come in AWS's binary frames."""
        is_stream = "eventstream" in content_type or (streamed and "json" not in content_type)
        return EventFraming() if is_stream else None

    def stream_decoder(self) -> ConverseStream:
        """A decoder for one stream."""
        return ConverseStream(think_tags=not self._traits.is_claude)

    def error(self, body: Any, status: int | None = None) -> ProviderError:
        """Classify by status, and then by wording."""
        return classify(body, status)

    def learn(self, error: ProviderError, request: ModelRequest) -> bool:
        """Do without whichever of our own choices the model has refused."""
        # For a model without cache points, Bedrock denies access to the feature.
        denied = error.status_code == 403 and "prompt caching" in str(error)
        if not (denied or isinstance(error, BadRequestError)):
            return False
        refused = self._refused
        limit = None if re.search(BLAMES_REASONING, str(error), re.I) else self._max_tokens(request)
        learned = (
            refused.learn_max_tokens(error, limit, MODEST_MAX_TOKENS)
            or refused.learn_turns(error, self._own_origins(request))
            or refused.learn_feature(error, self._features_in(request), request.reasoning_effort)
        )
        for feature, traits in _WITHOUT.items():
            if not self._uses(feature):
                self._traits = self._traits._replace(**traits)
        if not self._uses(Feature.RICH_SCHEMAS):
            self.schemas = PLAINEST
        return learned

    def _own_origins(self, request: ModelRequest) -> Iterator[Origin]:
        return (m.origin for m in request.messages if m.origin and self._is_replayed(m.origin))

    def _features_in(self, request: ModelRequest) -> set[Feature]:
        results = [result for message in request.messages for result in message.tool_results]
        point = self._cache_point(request) or self._system_point(request)
        present = {
            Feature.STREAMING: request.tools,
            Feature.SYSTEM_PROMPT: request.system or request.output_schema,
            Feature.CACHE_TTL: point and "ttl" in point["cachePoint"],
            Feature.CACHING: point,
            Feature.RESULT_STATUS: results and self._traits.result_status,
            Feature.FILES_IN_RESULTS: self._traits.in_results and any(r.media for r in results),
            Feature.CONTENT_BESIDE_RESULTS: results and self._traits.beside_results,
            Feature.TEXT_BESIDE_CALLS: results,
            Feature.REASONING_IN_HISTORY: any(self._own_origins(request)),
            Feature.TEMPERATURE: request.temperature is not None and self._traits.temperature,
            Feature.EFFORT: self._reasoning(request),
            Feature.STRICT_TOOLS: self._traits.structured and any(t.strict for t in request.tools),
            Feature.SCHEMA_MODE: self._native_schema(request),
            Feature.RICH_SCHEMAS: request.tools,
        }
        return {feature for feature, value in present.items() if value}
