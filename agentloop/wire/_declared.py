"""Hosted tools that bring their own `Declaration`, and so work with a codec that lacks them.

The kit adds what they declare to each request, and reads their calls from the items that replay a
turn. Those items go back to the API as they came, like any that a codec does not know.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic_core import to_json

from agentloop.provider import Declaration, HostedItem, ModelRequest
from agentloop.record import Json
from agentloop.transcript import HostedToolPart, ImagePart, Part, Source
from agentloop.wire._codec import Decoded, tool_call


class Declared:
    """The declarations that one request has for one provider and API.

    Attributes:
        others: The hosted tools that have none, which the codec must know itself.
    """

    def __init__(self, request: ModelRequest, provider: str, api: str) -> None:
        self._request = request
        found = [(tool, tool.declaration_for(provider, api)) for tool in request.hosted_tools]
        self._declared = [(tool.kind, each) for tool, each in found if each is not None]
        self.others = tuple(tool for tool, each in found if each is None)

    def __iter__(self) -> Iterator[Declaration]:
        return (declaration for _, declaration in self._declared)

    def added_to_fields(self, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        """A request's fields, with those of each declaration."""
        for declaration in self:
            fields = _combined(fields, declaration.fields)
        return fields

    def added_to_headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        """Headers by their lower-case names. A header that is set twice lists both values."""
        joined = {name.lower(): value for name, value in headers.items()}
        for name, value in (pair for each in self for pair in each.headers.items()):
            values = [each.strip() for each in joined.get(name.lower(), "").split(",")]
            if value not in values:
                joined[name.lower()] = ",".join(filter(None, (*values, value)))
        return joined

    def added_to_reply(self, decoded: Decoded) -> Decoded:
        """The reply, with a part for each call, ahead of the text that it led to."""
        calls: dict[str, HostedToolPart] = {}
        images: list[Part] = []
        for kind, form, item in self._matches(decoded.raw):
            call_id = _text(item, form.id) or f"{kind}-{len(calls) + 1}"
            known = calls.get(call_id) or (None if form.arguments else self._earlier(call_id))
            calls[call_id] = _read(item, form, known or HostedToolPart(kind=kind, id=call_id))
            images += _images(item, form)
        if not calls:
            return decoded
        # A codec may have made a part of its own, from the little that it understood.
        content = [calls.pop(p.id, p) if p.type == "hosted_tool" else p for p in decoded.content]
        start = next((n for n, p in enumerate(content) if p.type != "thinking"), len(content))
        content[start:start] = [*calls.values(), *images]
        return decoded._replace(content=content)

    def _matches(self, raw: Sequence[Any]) -> Iterator[tuple[str, HostedItem, Json]]:
        forms = [(kind, form) for kind, each in self._declared for form in each.items]
        for item in _items(raw) if forms else ():
            for kind, form in forms:
                if all(value in _values(item, path) for path, value in form.match.items()):
                    yield kind, form, item
                    break

    def _earlier(self, call_id: str) -> HostedToolPart | None:
        """The call for a result that came in a later reply."""
        parts = (part for message in reversed(self._request.messages) for part in message.content)
        return next((p for p in parts if p.type == "hosted_tool" and p.id == call_id), None)


def _combined(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any]:
    combined = dict(ours)
    for name, value in theirs.items():
        known = combined.get(name)
        if isinstance(known, list | tuple) and isinstance(value, list):
            value = [*known, *(each for each in value if each not in known)]
        elif isinstance(known, dict) and isinstance(value, dict):
            value = _combined(known, value)
        combined[name] = value
    return combined


def _items(raw: Sequence[Any]) -> Iterator[Json]:
    """A turn's items, and the blocks of those that are messages."""
    for item in raw:
        if isinstance(item, dict):
            yield item
            for blocks in (value for value in item.values() if isinstance(value, list)):
                yield from (block for block in blocks if isinstance(block, dict))


def _values(value: Any, path: str | None) -> list[Any]:
    """What a dotted path leads to, through every member of any list on the way."""
    values = [value] if path else []
    for name in path.split(".") if path else ():
        inner = [each.get(name) for each in values if isinstance(each, dict)]
        values = [m for each in inner for m in (each if isinstance(each, list) else [each])]
    return [each for each in values if each is not None]


def _text(value: Any, path: str | None) -> str:
    found = _values(value, path)
    return "\n".join(each if isinstance(each, str) else to_json(each).decode() for each in found)


def _read(item: Json, form: HostedItem, call: HostedToolPart) -> HostedToolPart:
    """The call, with what this item says about it."""
    arguments = {name: _argument(item, path) for name, path in form.arguments.items()}
    pages = _values(item, form.sources)
    sources = [
        Source(url=_text(page, form.url) or None, title=_text(page, form.title) or None)
        for page in pages
    ]
    failed = any(
        any(found) if value is True else value in found
        for path, value in form.failed.items()
        for found in [_values(item, path)]
    )
    return HostedToolPart(
        kind=call.kind,
        id=call.id,
        arguments=call.arguments | {name: v for name, v in arguments.items() if v is not None},
        output=next(filter(None, (_text(item, path) for path in form.output)), call.output),
        sources=tuple(dict.fromkeys([*call.sources, *sources])),
        is_error=call.is_error or failed,
    )


def _argument(item: Json, path: str) -> Any:
    values = _values(item, path)
    if len(values) != 1:
        return _text(item, path) or None
    if isinstance(values[0], str) and values[0].startswith("{"):  # some APIs send objects as text
        call = tool_call("any", "any", values[0], set())
        return call.unparsed or call.arguments
    return values[0]


def _images(item: Json, form: HostedItem) -> list[ImagePart]:
    extension = _text(item, form.image_format) or "png"
    media_type = "image/svg+xml" if extension == "svg" else f"image/{extension}"
    return [
        ImagePart(data=data, media_type=media_type) for data in _values(item, form.image) if data
    ]
