"""Turns MCP content into what an ordinary tool returns: text and media.

What a server marks for the user or for its app alone never reaches the model.
"""

import json
import re
from base64 import b64decode
from collections.abc import Iterable
from contextlib import suppress

from mcp import types

from agentloop.transcript import MediaPart, media_class

Piece = str | MediaPart

WITHHELD = "[The server sent a result, but none of it is meant for the model.]"

_TEXT_TYPE = re.compile(r"text/.*|.*[/+](?:json|xml|yaml|javascript)")


def read_result(result: types.CallToolResult) -> list[Piece]:
    """The model's part. Structured content follows as JSON, unless it only repeats the rest."""
    pieces = [read_block(block) for block in result.content if is_for_model(block)]
    if (data := result.structured_content) is not None and not _repeats(data, result.content):
        pieces.append(json.dumps(data, ensure_ascii=False))
    return pieces or ([WITHHELD] if result.content else [])


def as_return_value(pieces: Iterable[Piece]) -> list[Piece] | str:
    """One text, followed by any media."""
    pieces = list(pieces)
    text = "\n".join(piece for piece in pieces if isinstance(piece, str))
    media = [piece for piece in pieces if not isinstance(piece, str)]
    return [text, *media] if media else text


def is_for_model(item: types.ContentBlock | types.Resource | types.ResourceTemplate) -> bool:
    """Whether the server lets the model see it. A `ui://` resource is an app's page."""
    audience = item.annotations.audience if item.annotations else None
    located = item.resource if isinstance(item, types.EmbeddedResource) else item
    uri = str(getattr(located, "uri", None) or getattr(located, "uri_template", ""))
    return (not audience or "assistant" in audience) and not uri.startswith("ui://")


def read_block(block: types.ContentBlock) -> Piece:
    """One block of a result or a prompt."""
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ResourceLink):
        return f"[{block.name}]({block.uri}) {block.description or ''}".rstrip()
    if isinstance(block, types.EmbeddedResource):
        return read_contents(block.resource)
    return _media(block.data, block.mime_type)


def read_contents(contents: types.TextResourceContents | types.BlobResourceContents) -> Piece:
    """The contents of a resource."""
    if isinstance(contents, types.TextResourceContents):
        return contents.text
    return _media(contents.blob, contents.mime_type or "unknown")


def _media(data: str, declared: str) -> Piece:
    media_type = declared.partition(";")[0].strip().lower()
    data = re.sub(r"\Adata:[^,]*;base64,", "", data)  # some servers send a data URL
    if _TEXT_TYPE.fullmatch(media_type):
        with suppress(ValueError):
            if "\0" not in (text := b64decode(data).decode()):
                return text
    elif data and media_type.startswith(("image/", "audio/", "video/", "application/pdf")):
        return media_class(media_type)(data=data, media_type=media_type)
    return f"[The result holds data of the type {media_type}, which cannot be shown.]"


def _repeats(data: object, content: list[types.ContentBlock]) -> bool:
    """Servers send one value both ways, often under a single key such as "result"."""
    texts = [block.text for block in content if isinstance(block, types.TextContent)]
    values = [_parsed(text) for text in texts]
    blocks = [block.model_dump(by_alias=True, exclude_none=True) for block in content]
    forms = [*texts, *values, texts, values, blocks] if content else []
    wrapped = list(data.values()) if isinstance(data, dict) and len(data) == 1 else []
    return any(value in forms for value in (data, *wrapped))


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
