"""What an API's adapter supplies: requests to JSON and JSON to replies, with no I/O.

A decoder need not guard against odd shapes. Whatever `KeyError` or `TypeError` they cause becomes
a `ResponseInvalid`, and is retried.
"""

import os
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from pydantic_core import from_json, to_json

from agentloop.errors import BadRequestError, ContextLengthExceeded, OptionIgnored, ProviderError
from agentloop.events import Delta
from agentloop.provider import ModelRequest, StopReason, Usage
from agentloop.record import Json
from agentloop.transcript import Message, Origin, Part, ToolCallPart
from agentloop.wire._failures import CONTEXT_OVERFLOW, error_class, error_message
from agentloop.wire._json import MAX_TOOL_CALLS, check_values
from agentloop.wire._sse import EventParser
from agentloop.wire.http._failures import past_limit
from agentloop.wire.media import MediaRules
from agentloop.wire.schemas import SchemaRules, strict_schema

Items = Sequence[Mapping[str, Any]]


class Decoded(NamedTuple):
    """A reply, before the kit drops the calls of a refused one and fills an empty one.

    Attributes:
        raw: The history items that replay this turn. They must be acceptable to the API as they
            are, with the call ids and arguments of `content`.
        model: As the server names it.
        state: What later requests must echo. It becomes `Origin.state`.
        request_id: For an API that gives it in the body, and in no header.
    """

    content: Sequence[Part]
    raw: list[Any]
    stop_reason: StopReason
    raw_stop_reason: str | None
    usage: Usage
    model: str | None = None
    state: Json | None = None
    request_id: str | None = None


class StreamDecoder(Protocol):
    """Rebuilds the ordinary reply from one stream's events, so that both modes decode alike.

    It may also have the attribute `usage`: the `Usage` reported so far, or None. That is counted
    if the stream then fails or is left.
    """

    ended: bool
    """Set this at the event after which nothing more will come."""

    def feed(self, event: Any) -> Iterable[Delta]:
        """Take one event's JSON, and give its deltas. Raise if it reports an error."""

    def reply(self) -> Json | None:
        """The whole reply, or None if the stream stopped short."""


class Framing(Protocol):
    """Cuts one stream's bytes into events, each of which is JSON or the codec's `end_marker`."""

    def feed(self, chunk: bytes) -> Iterable[bytes]:
        """The events that this chunk completes."""

    def finish(self) -> Iterable[bytes]:
        """Any event that the end of the stream completes."""


class Target(NamedTuple):
    """Where one request goes, beneath the endpoint's URL.

    Attributes:
        path: Added to the URL's path. It must be percent-encoded already.
        query: Added to the URL's query.
        streamed: Whether the request asks for a stream, for a reply that does not name its type.
    """

    path: str = ""
    query: Mapping[str, str] = MappingProxyType({})
    streamed: bool = False


class Codec(ABC):
    """One API, for one model.

    Attributes:
        api: Names the wire format in origins.
        history_field: The field of a request that holds the conversation. A dotted path, such as
            "input.messages", names one inside another.
        tools_field: Likewise, for the list of tools.
        call_id: The ids that the API accepts. Others are replaced, on call and result alike.
        end_marker: An event's data that is no JSON and ends a stream. It sets `ended`.
        media: The files that the target takes. See `agentloop.wire.media`.
        schemas: The schemas that it takes, or None to be given them as they were written. See
            `agentloop.wire.schemas`. `learn` may replace this and `media`.
        searches_tools: Whether the provider has a tool search. If so, a request's tools may be
            `deferred`, and a search in a reply is a `HostedToolPart` of the kind "tool_search".
    """

    api: str
    history_field = "messages"
    tools_field = "tools"
    call_id = re.compile(r"[A-Za-z0-9_-]{1,40}")
    end_marker = b"[DONE]"
    media = MediaRules()
    schemas: SchemaRules | None = None
    searches_tools = False

    def __init__(self, model: str) -> None:
        self.model = model
        self._ignored: set[str] = set()

    def adapt(self, request: ModelRequest) -> ModelRequest:
        """Rewrite a request before it is encoded, as with `schema_in_prompt`."""
        return request

    @abstractmethod
    def encode_settings(self, request: ModelRequest, stream: bool) -> Mapping[str, Any]:
        """All but the history and the tools. Raise `ConfigurationError` to refuse an option.

        It may ask for a stream when `stream` is false: the reply is then collected.
        """

    def target(self, request: ModelRequest, settings: Mapping[str, Any], stream: bool) -> Target:
        """Where this request goes, given its encoded `settings`. By default, the endpoint's URL."""
        return Target(streamed=bool(settings.get("stream")))

    @abstractmethod
    def encode_tools(self, request: ModelRequest) -> Items:
        """The list of tools, from `request.tools` and `hosted_tools` alone. It is reused."""

    def strict_form(self, schema: Json) -> Json | None:
        """One of the request's schemas for strict mode, or None if it must go without.

        Use it for the output schema, and for the tools that are `strict`. Where `schemas.strict`
        allows no optional property, null stands for an absent one, and is dropped from the reply.
        """
        rules = self.schemas.strict if self.schemas else None
        return strict_schema(schema, rules, optional_as_null=True) if rules else None

    def encode_preamble(self, request: ModelRequest) -> Items:
        """History items that stand before the conversation, such as a system message."""
        return ()

    @abstractmethod
    def encode_message(self, message: Message) -> Items:
        """The history items for a message, from its parts.

        The kit has repaired it: it holds no thinking, hosted-tool or blank text parts, and its
        ids and tool names are legal. A user message's media fits `media`.
        """

    def can_replay(self, origin: Origin) -> bool:
        """False has a turn of our own rebuilt from its parts, as after `learn` saw it refused."""
        return True

    def replay(self, origin: Origin) -> Items:
        """The history items for a turn that this provider, API and model made."""
        return list(origin.raw)

    def mark_last(self, items: Items, request: ModelRequest) -> Items:
        """Return the last message's items with a cache marker, without changing those given."""
        return items

    @abstractmethod
    def decode(self, reply: Json, request: ModelRequest) -> Decoded:
        """Read a reply. Raise `self.error(reply)` if it reports a failure."""

    def usage(self, reply: Any) -> Usage | None:
        """What a reply or an error body reports as used, when `decode` gives no answer."""
        return None

    def framing(self, content_type: str, streamed: bool) -> Framing | None:
        """How to cut a response of this type into events, or None if it is one JSON value."""
        is_stream = "event-stream" in content_type or (streamed and "json" not in content_type)
        return EventParser() if is_stream else None

    @abstractmethod
    def stream_decoder(self) -> StreamDecoder:
        """A decoder for one stream."""

    def error(self, body: Any, status: int | None = None) -> ProviderError:
        """Classify a failure. `body` is JSON or text, and `status` is None inside a 200."""
        kind, message = error_class(status), error_message(body)
        if kind is BadRequestError and re.search(CONTEXT_OVERFLOW, message[:2000], re.IGNORECASE):
            kind = ContextLengthExceeded
        return kind(message)

    def learn(self, error: ProviderError, request: ModelRequest) -> bool:
        """Change how requests are encoded so that this refusal does not recur, and return True.

        The request is then encoded afresh and sent again, as a logged attempt. All the runs of a
        client share its codec, so what is learned holds for them all.
        """
        return False

    def ignore(self, option: str, reason: str = "does not support it") -> None:
        """Warn, once, that an option which only tunes the reply is being left out."""
        if option not in self._ignored:
            self._ignored.add(option)
            message = f"{option} is left out, because {self.model} {reason}."
            warnings.warn(message, OptionIgnored, stacklevel=2)


def tool_call(call_id: object, name: object, arguments: object, seen: set[str]) -> ToolCallPart:
    """A call from what a server sent. `seen` collects the ids of one reply.

    An id that is missing or repeated is replaced. Arguments may be an object, JSON text or blank.
    """
    if not isinstance(call_id, str) or not call_id.strip() or call_id in seen:
        call_id = f"call_{os.urandom(12).hex()}"
    seen.add(call_id)
    if len(seen) > MAX_TOOL_CALLS:
        raise past_limit(f"The reply holds more than {MAX_TOOL_CALLS:,} tool calls.")
    parsed, unparsed = arguments, None
    try:
        if isinstance(arguments, str):
            check_values(arguments.encode(errors="replace"))
            parsed = from_json(arguments.strip() or "{}", allow_inf_nan=False)
        # 1e999 is read as infinity, which a saved transcript would turn into null.
        if b"Infinity" in (written := to_json(parsed)):
            from_json(written, allow_inf_nan=False)
    except ValueError:
        parsed = str(arguments)
    if parsed is not None and not isinstance(parsed, dict):
        unparsed = arguments if isinstance(arguments, str) else to_json(arguments).decode()
    return ToolCallPart(
        id=call_id,
        tool_name=str(name or ""),
        arguments=parsed if isinstance(parsed, dict) else {},
        unparsed=unparsed,
    )
