"""The Messages API: what a request holds, and why."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

from agentloop.errors import BadRequestError, ConfigurationError, ProviderError
from agentloop.provider import ModelRequest, Usage
from agentloop.transcript import Message, Origin
from agentloop.wire import Codec, Decoded, Items, Json, SystemPrompts, schema_in_prompt
from agentloop.wire.schemas import PLAINEST
from agentloop.wire.truncation import check_prompt
from agentloop_anthropic import blocks, hosted, replies
from agentloop_anthropic.caching import MarkedMessage, with_inner_markers
from agentloop_anthropic.failures import classify
from agentloop_anthropic.hosted import Container
from agentloop_anthropic.models import traits_of
from agentloop_anthropic.refusals import Feature, MessagesRefusals, guesses_at_max_tokens
from agentloop_anthropic.replay import blocks_of
from agentloop_anthropic.stream import MessagesStream
from agentloop_anthropic.usage import read_usage

if TYPE_CHECKING:
    from anthropic import types
    from anthropic.types.beta import BetaThinkingConfigAdaptiveParam
    from anthropic.types.message_create_params import MessageCreateParamsBase

DEFAULT_MAX_TOKENS = 16_000
# A longer reply may take over ten minutes, and a connection that is idle so long gets dropped.
MAX_PLAIN_REPLY = 21_333
BINDING_BETA = "thinking-binding-controls-2026-08-01"


class MessagesCodec(Codec):
    """Messages, for one model.

    Args:
        model: Its name, which also tells what it accepts.
        provider: The endpoint's name, by which the codec knows its own turns.
        cloud: Whether a cloud hosts the model. It is then Claude under any name, and the cache
            marker goes on a block, because not every cloud takes one on the request.
        betas: The transport's own `anthropic-beta` header, which ours must repeat.
        self_hosted: Whether the server may be one that cuts a prompt silently, as Ollama does.
    """

    api = "messages"
    call_id = re.compile(r"[A-Za-z0-9_-]{1,64}")
    schemas = blocks.SCHEMAS

    def __init__(
        self,
        model: str,
        provider: str = "anthropic",
        *,
        cloud: bool = False,
        betas: str = "",
        self_hosted: bool = False,
    ) -> None:
        super().__init__(model)
        self._author, self._betas = (provider, self.api, model), betas
        self._traits = traits_of(model, surely_claude=cloud)
        self._may_cut_prompts = self_hosted and not self._traits.is_claude
        self._refused = MessagesRefusals()
        if cloud:
            self._refused.features.add(Feature.REQUEST_MARKER)
        self._system_prompts = SystemPrompts()
        self.searches_tools = self._traits.searches_tools
        self.media = blocks.CLAUDE_MEDIA if self._traits.is_claude else blocks.ANY_MEDIA

    def _uses(self, feature: Feature) -> bool:
        return feature not in self._refused.features

    def adapt(self, request: ModelRequest) -> ModelRequest:
        """Settle how a typed result is asked for, and keep edited history acceptable."""
        if request.output_schema and not self._native_schema(request):
            request = schema_in_prompt(request)
        if any(m.origin and "unpaired" in m.origin.state for m in request.messages):
            request = hosted.without_broken_pairs(request, self._replayed)
        if "block_binding" in (self._thinking(request) or ()):
            headers = {name.lower(): value for name, value in request.extra_headers.items()}
            betas = filter(None, (headers.get("anthropic-beta", self._betas), BINDING_BETA))
            headers["anthropic-beta"] = ",".join(betas)
            request = request.model_copy(update={"extra_headers": headers})
        if marker := self._cache_marker(request):
            request = with_inner_markers(request, dict(marker))
        return request

    def _native_schema(self, request: ModelRequest) -> Json | None:
        """The schema mode cannot be combined with citations, which the web tools bring."""
        cited = any(tool.kind != "code_execution" for tool in request.hosted_tools)
        if request.output_schema is None or cited or not self._traits.is_claude:
            return None
        if not self._uses(Feature.SCHEMA_MODE):
            return None
        tools = request.tools if self._uses(Feature.STRICT_TOOLS) else ()
        schema = request.output_schema.json_schema
        return blocks.strict_forms(tools, self._traits.strict_limits, schema)[-1]

    def _own_origins(self, request: ModelRequest) -> Iterator[Origin]:
        """Those of this provider and model, newest first."""
        for message in reversed(request.messages):
            if message.origin is not None and message.origin.author == self._author:
                yield message.origin

    def _replayed(self, message: Message) -> list[Json] | None:
        origin = message.intact_origin()
        if origin and origin.author == self._author and self.can_replay(origin):
            return blocks_of(origin)
        return None

    def _max_tokens(self, request: ModelRequest) -> int:
        return min(request.max_tokens or DEFAULT_MAX_TOKENS, self._refused.max_tokens)

    def encode_settings(self, request: ModelRequest, stream: bool) -> Mapping[str, Any]:
        """The fields that are set."""
        limit = self._max_tokens(request)
        fields: MessageCreateParamsBase = {"model": self.model, "max_tokens": limit, "messages": ()}
        marker = self._cache_marker(request)
        if request.system and request.system.strip():
            system: types.TextBlockParam = {"type": "text", "text": request.system}
            shared = self._system_marker(request)
            fields["system"] = [{**system, "cache_control": shared} if shared else system]
        if marker and self._uses(Feature.REQUEST_MARKER):
            fields["cache_control"] = marker
        if request.stop_sequences:
            if self._traits.is_claude and not all(map(str.strip, request.stop_sequences)):
                raise ConfigurationError("Anthropic takes no stop sequence of whitespace alone.")
            fields["stop_sequences"] = request.stop_sequences
        if choice := self._tool_choice(request):
            fields["tool_choice"] = choice
        if config := self._output_config(request):
            fields["output_config"] = config
        if container := self._container(request):
            fields["container"] = container.id
        # The SDK's type for a request lacks these, or lacks the form that we send.
        others = {
            "thinking": self._thinking(request),
            "temperature": self._temperature(request),
            "stream": stream or limit > MAX_PLAIN_REPLY or None,
        }
        return {**fields, **{name: value for name, value in others.items() if value is not None}}

    def _cache_marker(self, request: ModelRequest) -> types.CacheControlEphemeralParam | None:
        """For the whole request. By default it waits for a sign that the conversation goes on."""
        goes_on = request.tools or request.hosted_tools or len(request.messages) > 1
        return self._allowed_marker(request) if goes_on or request.cache else None

    def _system_marker(self, request: ModelRequest) -> types.CacheControlEphemeralParam | None:
        """A marker of its own lets other conversations read the system prompt."""
        if marker := self._allowed_marker(request):
            lifetime_seconds = 3600 if marker.get("ttl") == "1h" else 300
            if self._system_prompts.is_repeated(request, lifetime_seconds):
                return marker
        return self._cache_marker(request)

    def _allowed_marker(self, request: ModelRequest) -> types.CacheControlEphemeralParam | None:
        if not (self._traits.is_claude if request.cache is None else request.cache):
            return None
        if not self._uses(Feature.CACHING):
            if request.cache:
                self.ignore("cache")
            return None
        # A marker may not outlive an earlier one, so all take the lifetime that the user chose.
        chosen = request.extra_body.get("cache_control") or {}
        return cast("types.CacheControlEphemeralParam", {"type": "ephemeral", **chosen})

    def _temperature(self, request: ModelRequest) -> float | None:
        refused = self._traits.is_claude or not self._uses(Feature.TEMPERATURE)
        if request.temperature is not None and refused:
            self.ignore("temperature")
            return None
        return request.temperature

    def _tool_choice(self, request: ModelRequest) -> types.ToolChoiceParam | None:
        wish, serial = request.tool_choice, request.parallel_tool_calls is False
        if not (request.tools or request.hosted_tools):
            if wish == "required":
                raise ConfigurationError('tool_choice="required" needs at least one tool.')
            return None
        if wish == "none":
            return {"type": "none"}
        if wish != "required":
            if serial:
                return {"type": "auto", "disable_parallel_tool_use": True}
            return {"type": "auto"} if wish else None
        if not self._traits.forcible:
            raise ConfigurationError(
                f'{self.model} cannot be forced to call a tool. Leave out tool_choice="required" '
                "and ask for the call in the prompt; for a typed answer, use output_type."
            )
        return {"type": "any", "disable_parallel_tool_use": True} if serial else {"type": "any"}

    def _output_config(self, request: ModelRequest) -> types.OutputConfigParam:
        config: types.OutputConfigParam = {}
        if (effort := request.reasoning_effort) is not None:
            taken = effort in self._traits.efforts and effort not in self._refused.efforts
            if effort != "none" and effort != "minimal" and taken:
                config["effort"] = effort
            else:
                self.ignore(f'reasoning_effort="{effort}"')
        if schema := self._native_schema(request):
            config["format"] = {"type": "json_schema", "schema": schema}
        return config

    def _thinking(self, request: ModelRequest) -> BetaThinkingConfigAdaptiveParam | None:
        """Ask for readable thinking, and for blocks that an edit made invalid to be dropped."""
        if (request.extra_body.get("thinking") or {}).get("type", "adaptive") != "adaptive":
            return None
        if not self._uses(Feature.THINKING):
            return None
        thinking: BetaThinkingConfigAdaptiveParam = {"type": "adaptive", "display": "summarized"}
        # Where the name of a deployment hides the model, its replies tell.
        latest = next(self._own_origins(request), None)
        if self._traits.bound or (latest and "bound" in latest.state):
            if self._uses(Feature.BINDING):
                thinking["block_binding"] = {"prefix_mismatch_behavior": "drop_block"}
            return thinking
        wanted = self._traits.adaptive and request.reasoning_effort in self._traits.efforts
        return thinking if wanted else None

    def _container(self, request: ModelRequest) -> Container | None:
        """The sandbox of earlier code, with its files. To name one that has expired is an error."""
        if any(tool.kind == "code_execution" for tool in request.hosted_tools):
            for origin in self._own_origins(request):
                if reported := origin.state.get("container"):
                    container = Container.reported(reported)
                    gone = container.id in self._refused.lost_containers or container.has_expired()
                    return None if gone else container
        return None

    def encode_tools(self, request: ModelRequest) -> Items:
        """Our tools, and then Anthropic's, with its search if any of ours is deferred."""
        names = [tool.name for tool in request.tools] + [t.kind for t in request.hosted_tools]
        if twice := [tool.kind for tool in request.hosted_tools if names.count(tool.kind) > 1]:
            raise ConfigurationError(f"Two tools are named {twice[0]}: rename or remove one.")
        ours = map(blocks.definition, request.tools, self._strict_tools(request))
        search = [hosted.TOOL_SEARCH] if hosted.searches_tools(request) else []
        return [*ours, *map(hosted.declaration, request.hosted_tools), *search]

    def _strict_tools(self, request: ModelRequest) -> list[Json | None]:
        if not self._uses(Feature.STRICT_TOOLS):
            return [None] * len(request.tools)
        return blocks.strict_forms(request.tools, self._traits.strict_limits)

    def encode_message(self, message: Message) -> Items:
        """One message of blocks."""
        content: list[Any] = blocks.content_of(message)
        if isinstance(message, MarkedMessage):
            content[-1] = {**content[-1], "cache_control": message.marker}
        return [{"role": message.role, "content": content}]

    def can_replay(self, origin: Origin) -> bool:
        """Whether the server has yet to refuse this turn."""
        return self._refused.can_replay(origin)

    def replay(self, origin: Origin) -> Items:
        """One message, also for a turn that came as several replies."""
        content = blocks_of(origin)
        return [{"role": "assistant", "content": content}] if content else []

    def mark_last(self, items: Items, request: ModelRequest) -> Items:
        """Trim a turn that is to be continued, and put the cache marker here if need be."""
        if not items:
            return items
        *others, last = items[-1]["content"]
        changes: Json = {}
        if items[-1]["role"] == "assistant" and last["type"] == "text":
            changes["text"] = last["text"].rstrip()  # the API continues no trailing whitespace
        if not self._uses(Feature.REQUEST_MARKER) and (marker := self._cache_marker(request)):
            changes["cache_control"] = marker
        if not changes:
            return items
        return [*items[:-1], {**items[-1], "content": [*others, last | changes]}]

    def decode(self, reply: Json, request: ModelRequest) -> Decoded:
        """Read a reply."""
        if reply.get("error"):
            raise self.error(reply)
        decoded = replies.decode(reply, request, think_tags=not self._traits.is_claude)
        if self._may_cut_prompts:
            check_prompt(request, decoded.usage.total_input_tokens)
        return decoded

    def usage(self, reply: Any) -> Usage | None:
        """What a reply that gave no answer has used."""
        return read_usage(reply["usage"]) if reply.get("usage") else None

    def stream_decoder(self) -> MessagesStream:
        """A decoder for one stream."""
        return MessagesStream(think_tags=not self._traits.is_claude)

    def error(self, body: Any, status: int | None = None) -> ProviderError:
        """Classify by code and type, and else by status."""
        return classify(body, status)

    def learn(self, error: ProviderError, request: ModelRequest) -> bool:
        """Do without whichever of our own choices the server has refused."""
        refused, container = self._refused, self._container(request)
        if container and refused.learn_container(error, container):
            return True
        if not isinstance(error, BadRequestError):
            return False
        learned = (
            refused.learn_max_tokens(error, self._max_tokens(request), guesses_at_max_tokens(error))
            or refused.learn_turns(error, self._own_origins(request))
            or refused.learn_feature(error, self._features_in(request), request.reasoning_effort)
        )
        if not self._uses(Feature.RICH_SCHEMAS):
            self.schemas = PLAINEST
        if not self._uses(Feature.TOOL_SEARCH):
            self.searches_tools = False
        return learned

    def _features_in(self, request: ModelRequest) -> set[Feature]:
        thinking, marker = self._thinking(request), self._cache_marker(request)
        present = {
            Feature.TOOL_SEARCH: self.searches_tools and hosted.searches_tools(request),
            Feature.BINDING: thinking and "block_binding" in thinking,
            Feature.THINKING: thinking,
            Feature.EFFORT: request.reasoning_effort in self._traits.efforts,
            Feature.TEMPERATURE: request.temperature is not None,
            Feature.REQUEST_MARKER: marker,
            Feature.CACHING: self._system_marker(request),
            Feature.STRICT_TOOLS: any(tool.strict for tool in request.tools),
            Feature.SCHEMA_MODE: request.output_schema,
            Feature.RICH_SCHEMAS: request.tools,
        }
        return {feature for feature, value in present.items() if value}
