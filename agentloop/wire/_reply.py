"""From an HTTP response to a `ModelResponse` or a typed error, by way of a codec."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from agentloop.client import deltas_of
from agentloop.errors import AgentLoopError, ProviderError, ResponseInvalid
from agentloop.events import Step, ToolCallDelta, UsageReported
from agentloop.provider import ModelRequest, ModelResponse, StopReason, Usage
from agentloop.transcript import Origin, TextPart, checksum
from agentloop.wire._codec import Codec, Framing
from agentloop.wire._declared import Declared
from agentloop.wire._endpoint import Endpoint
from agentloop.wire._failures import retry_after
from agentloop.wire._json import JsonReader
from agentloop.wire.http._response import HttpResponse
from agentloop.wire.schemas._translation import Translation


class Prepared(NamedTuple):
    """A request as the codec is given it, and the way back from its schemas to the originals."""

    request: ModelRequest
    translation: Translation | None
    searchable_tools: tuple[str, ...] | None = None


@contextmanager
def _blaming_the_reply() -> Iterator[None]:
    """Whatever goes wrong with a server's bytes is the reply's fault."""
    try:
        yield
    except AgentLoopError:
        raise
    except Exception as error:
        message = f"The reply makes no sense ({type(error).__name__}: {error})."
        raise ResponseInvalid(message) from None


def _check_names(delta: ToolCallDelta) -> None:
    if not (isinstance(delta.tool_name, str) and isinstance(delta.call_id, str)):
        raise TypeError("a call's name or id is not text")


def _reported_usage(codec: Codec, endpoint: Endpoint, reply: Any) -> Usage | None:
    with suppress(Exception):  # the reply has failed already, and may have any shape
        if usage := codec.usage(reply):
            return endpoint.attributed(usage)
    return None


def decode_reply(
    codec: Codec, endpoint: Endpoint, reply: Any, sent: Prepared, request_id: str | None = None
) -> ModelResponse:
    """The response that a reply's JSON stands for. An error carries any usage that it reports."""
    try:
        with _blaming_the_reply():
            declared = Declared(sent.request, endpoint.provider, codec.api)
            decoded = declared.added_to_reply(codec.decode(reply, sent.request))
            content, origin = decoded.content, None
            if sent.translation:
                content = sent.translation.restore(content)
            if decoded.stop_reason in (StopReason.REFUSAL, StopReason.ERROR):
                content = [part for part in content if part.type != "tool_call"]
            if content and len(content) == len(decoded.content):
                origin = Origin(
                    provider=endpoint.provider,
                    api=codec.api,
                    model=codec.model,
                    raw=decoded.raw,
                    state=decoded.state or {},
                    checksum=checksum(content),
                )
            if not content and decoded.stop_reason is not StopReason.MAX_TOKENS:
                content = [TextPart(text="")]
            return ModelResponse(
                content=tuple(content),
                origin=origin,
                stop_reason=decoded.stop_reason,
                raw_stop_reason=decoded.raw_stop_reason,
                usage=endpoint.attributed(decoded.usage),
                model=decoded.model or codec.model,
                provider=endpoint.provider,
                request_id=request_id or decoded.request_id,
                searchable_tools=sent.searchable_tools,
            )
    except ProviderError as error:
        error.usage = error.usage or _reported_usage(codec, endpoint, reply)
        raise


class ReplyReader:
    """Reads one response."""

    def __init__(
        self, codec: Codec, endpoint: Endpoint, sent: Prepared, response: HttpResponse
    ) -> None:
        self._codec, self._endpoint, self._sent = codec, endpoint, sent
        self._response, self._json = response, JsonReader()
        ids = (response.headers.get(name) for name in endpoint.request_id_headers)
        self._request_id = next(filter(None, ids), None)
        self._whole: Any = None
        self._usage: Usage | None = None

    async def steps(self, streamed: bool, deltas: bool) -> AsyncGenerator[Step, None]:
        """Yield any deltas and then the response.

        Args:
            streamed: Whether the request asked for a stream.
            deltas: Whether anyone wants them.
        """
        codec, response = self._codec, self._response
        try:
            if not 200 <= response.status < 300:
                raise await self._refusal()
            framing = codec.framing(response.headers.get("content-type", "").lower(), streamed)
            if framing:
                async for steps in self._read_stream(framing):
                    for step in steps:
                        if isinstance(step, UsageReported) or (deltas and not self._waits(step)):
                            yield step
            else:
                with _blaming_the_reply():
                    self._whole = self._json.parse(await response.read_all())
            answer = decode_reply(codec, self._endpoint, self._whole, self._sent, self._request_id)
        except ProviderError as error:
            error.request_sent = True
            error.phase = error.phase or "body"
            error.status_code = error.status_code or response.status
            error.request_id = error.request_id or self._request_id
            error.usage = error.usage or (self._usage and self._endpoint.attributed(self._usage))
            raise
        for delta in deltas_of(answer) if deltas else ():
            if not framing or self._waits(delta):
                yield delta
        yield answer

    def _waits(self, step: Step) -> bool:
        """Arguments under the names that we made up are shown only once those are mapped back."""
        if isinstance(step, ToolCallDelta) and (translation := self._sent.translation):
            return step.tool_name in translation.tools_with_aliases
        return False

    async def _read_stream(self, framing: Framing) -> AsyncGenerator[list[Step], None]:
        """Yield the steps of each piece that arrives, and leave the whole reply in `_whole`."""
        decoder, more = self._codec.stream_decoder(), True
        while more and not decoder.ended:
            more = bool(piece := await self._response.read())
            steps: list[Step] = []
            try:
                with _blaming_the_reply():
                    for event in framing.feed(piece) if more else framing.finish():
                        if decoder.ended or event == self._codec.end_marker:
                            decoder.ended = True
                            break
                        for delta in decoder.feed(self._json.parse(event)):
                            if not isinstance(delta.text, str):
                                raise TypeError("a delta is not text")
                            if isinstance(delta, ToolCallDelta):
                                _check_names(delta)
                            steps.append(delta)
            except ProviderError:
                yield steps + self._new_usage(decoder)
                raise
            yield steps + self._new_usage(decoder)
        with _blaming_the_reply():
            self._whole = decoder.reply()
        if self._whole is None:
            raise ResponseInvalid("The stream stopped before the reply was complete.")

    def _new_usage(self, decoder: object) -> list[Step]:
        usage: Usage | None = getattr(decoder, "usage", None)
        if usage is None or usage is self._usage:
            return []
        self._usage = usage
        endpoint = self._endpoint
        return [UsageReported(endpoint.provider, self._codec.model, endpoint.attributed(usage))]

    async def _refusal(self) -> ProviderError:
        codec, status, headers = self._codec, self._response.status, self._response.headers
        body: Any = ""
        with suppress(ValueError, ProviderError):  # the status says enough
            content = await self._response.read_all()
            body = content.decode(errors="replace")
            body = self._json.parse(body.encode())
        try:
            error = codec.error(body, status)
        except Exception:
            error = Codec.error(codec, body, status)
        error.phase, error.usage = "status", _reported_usage(codec, self._endpoint, body)
        if status == 503:
            error.patience_seconds = max(error.patience_seconds, self._endpoint.cold_start_seconds)
        if (advice := headers.get("x-should-retry")) in ("true", "false"):
            error.retryable = advice == "true"
        if error.retry_after is None:
            error.retry_after = retry_after(headers)
        return error
