"""Reads a reply: its parts, why it ended, and the turn that replays it."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from agentloop.errors import BadRequestError, ResponseInvalid
from agentloop.provider import ModelRequest, StopReason
from agentloop.transcript import Part, TextPart, ThinkingPart, ToolCallPart, media_class
from agentloop.wire import Decoded, Json, tool_call
from agentloop.wire.think_tags import split_thinking
from agentloop_gemini import hosted
from agentloop_gemini.citations import with_citations
from agentloop_gemini.contents import function_call, own_name
from agentloop_gemini.usage import read_usage

CONTINUATION = "continuation_token"
SUGGESTIONS = "search_suggestions"

_FILTERED = """
    SAFETY RECITATION LANGUAGE BLOCKLIST PROHIBITED_CONTENT SPII MODEL_ARMOR ESCALATION
    PUP_LIMITED_DISABLED IMAGE_SAFETY IMAGE_PROHIBITED_CONTENT IMAGE_RECITATION
"""
_FAILED = """
    MALFORMED_FUNCTION_CALL MALFORMED_RESPONSE UNEXPECTED_TOOL_CALL TOO_MANY_TOOL_CALLS OTHER
    IMAGE_OTHER NO_IMAGE
"""
_STOP_REASONS = {
    "STOP": StopReason.END_TURN,
    "MAX_TOKENS": StopReason.MAX_TOKENS,
    "CONTINUATION": StopReason.PAUSED,
    **dict.fromkeys(_FILTERED.split(), StopReason.REFUSAL),
    **dict.fromkeys(_FAILED.split(), StopReason.ERROR),
}
# The model writes its calls in these forms, and the server sometimes fails to parse one.
_UNPARSED_CALL = r"(?:\A|tool_code\s+|call:)(?:print\()?default_api[.:]([\w.-]+)\s*[({]"
_NO_CONTENT = {"thought", "thoughtSignature"}


class Calls:
    """The function calls of one reply."""

    def __init__(self) -> None:
        self.count = 0
        self._ids: set[str] = set()
        self._given: dict[str, Json] = {}

    def add(self, given: Json) -> ToolCallPart | None:
        """The call, or None if a gateway has only repeated one."""
        if given.get("willContinue") or given.get("partialArgs"):
            raise BadRequestError("A call came in pieces: leave out streamFunctionCallArguments.")
        if self._given.get(given.get("id", "")) == given:
            return None
        name = own_name(given.get("name") or "")
        call = tool_call(given.get("id"), name, given.get("args"), self._ids)
        self._given[call.id] = given
        self.count += 1
        return call


def read_reply(reply: Json, request: ModelRequest, model: str) -> Decoded:
    """The first candidate of a reply, whether that came whole or was rebuilt from a stream."""
    model = str(reply.get("modelVersion") or model).removeprefix("models/")
    usage, request_id = read_usage(reply, model), reply.get("responseId")
    if blocked := (reply.get("promptFeedback") or {}).get("blockReason"):
        return Decoded([], [], StopReason.REFUSAL, blocked, usage, model, None, request_id)
    candidate = reply["candidates"][0]
    reason = candidate.get("finishReason")
    if reason == "MISSING_THOUGHT_SIGNATURE":
        raise BadRequestError("A turn of the conversation lacks its thought signature.")
    content, parts = _read_parts(parts_of(candidate), cut=reason == "MAX_TOKENS")
    if not (reason or content):
        raise ResponseInvalid("The reply has neither content nor a finish reason.")
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        # Sources in an odd form are no reason to throw an answer away.
        content = with_citations(hosted.with_metadata(content, candidate), candidate)
    stop, state = _stop_reason(reason, content, request), _state(candidate, content)
    if stop is StopReason.PAUSED and not state[CONTINUATION]:
        stop = StopReason.MAX_TOKENS
    elif stop is StopReason.PAUSED and all(p.type == "text" and p.text.isspace() for p in content):
        content.insert(0, ThinkingPart(text="", redacted=True))  # a blank turn keeps no state
    raw = [{"role": "model", "parts": parts}]
    return Decoded(content, raw, stop, reason, usage, model, state, request_id)


def parts_of(candidate: Json) -> list[Json]:
    """A candidate that was filtered, or that spent its allowance on thinking, has none."""
    parts = (candidate.get("content") or {}).get("parts") or ()
    # Some gateways write null for each field that is not set.
    return [{name: value for name, value in part.items() if value is not None} for part in parts]


def _read_parts(given: list[Json], cut: bool) -> tuple[list[Part], list[Json]]:
    """Our parts, and the API's as it takes them back."""
    content: list[Part] = []
    replayed: list[Json] = []
    calls, has_text = Calls(), False
    for part in joined_text(given):
        if "functionCall" in part:
            if (call := calls.add(part["functionCall"])) is None:
                continue
            content.append(call)
            part = {**part, "functionCall": function_call(call)}
        elif result := part.get("codeExecutionResult"):
            hosted.add_code_result(content, result)
        elif used := hosted.call_in(part):
            content.append(used)
        elif part.get("thought"):
            # A draft of an image is a thought too.
            content += [ThinkingPart(text=part["text"])] if part.get("text") else []
        elif text := part.get("text"):
            thought, text = ("", text) if has_text else split_thinking(text, cut=cut)
            content += [ThinkingPart(text=thought)] if thought else []
            content += [TextPart(text=text)] if text else []
            has_text = True
        elif file := part.get("inlineData") or part.get("fileData"):
            content.append(_media(file))
        replayed.append(part)
    return content, replayed


def joined_text(parts: Iterable[Json]) -> Iterator[Json]:
    """The parts, with neighbouring pieces of text as one, unless each has a signature.

    A stream gives the signature of a text in a piece of its own. Other empty pieces are dropped,
    since the API refuses them.
    """
    pieces: list[str] = []
    fields: Json = {}
    for part in parts:
        text, signed = part.get("text"), bool(part.get("thoughtSignature"))
        is_text = part.keys() <= {"text", *_NO_CONTENT}
        if is_text and not (text or signed):
            continue
        same_kind = bool(part.get("thought")) == bool(fields.get("thought"))
        if pieces and not (is_text and same_kind and not (signed and "thoughtSignature" in fields)):
            yield {**fields, "text": "".join(pieces)}
            pieces, fields = [], {}
        if is_text:
            pieces.append(text or "")
            fields |= {name: part[name] for name in _NO_CONTENT if part.get(name)}
        else:
            yield part
    if pieces:
        yield {**fields, "text": "".join(pieces)}


def _media(file: Json) -> Part:
    media_type = file.get("mimeType") or "application/octet-stream"
    if url := file.get("fileUri"):
        return media_class(media_type)(media_type=media_type, url=url)
    data = file.get("data", "").replace("-", "+").replace("_", "/")
    return media_class(media_type)(media_type=media_type, data=data)


def _stop_reason(reason: str | None, content: list[Part], request: ModelRequest) -> StopReason:
    stop = _STOP_REASONS.get(reason or "", StopReason.UNKNOWN)
    if any(part.type == "tool_call" for part in content):
        # An ending that we do not know may be a filter's, and then the calls must not run.
        whole = StopReason.TOOL_USE if stop is StopReason.PAUSED else stop
        return StopReason.ERROR if stop is StopReason.UNKNOWN else whole
    if stop is StopReason.END_TURN and request.tools and request.tool_choice != "none":
        text = "".join(part.text for part in content if part.type == "text").lstrip()
        written = set(map(own_name, re.findall(_UNPARSED_CALL, text)))
        if names := [tool.name for tool in request.tools if tool.name in written]:
            raise ResponseInvalid(
                f"The model wrote a call of {names[0]} as text, so it was not run."
            )
    return stop


def _state(candidate: Json, content: list[Part]) -> Json:
    """The token is always there, so that the end of a continued turn replaces that of its start."""
    goes_on = candidate.get("finishReason") == "CONTINUATION"
    goes_on = goes_on and not any(part.type == "tool_call" for part in content)
    state = {CONTINUATION: candidate.get("continuationToken") if goes_on else None}
    entry = (candidate.get("groundingMetadata") or {}).get("searchEntryPoint") or {}
    return {**state, SUGGESTIONS: html} if (html := entry.get("renderedContent")) else state
