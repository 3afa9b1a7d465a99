"""Turns an MCP result into what an ordinary tool returns: text, images and PDFs."""

import json

from mcp import types

from agentloop.transcript import DocumentPart, ImagePart

Piece = str | ImagePart | DocumentPart

# Providers refuse any other kind, and would go on refusing the transcript that holds it.
_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def read_result(result: types.CallToolResult) -> tuple[str, list[ImagePart | DocumentPart]]:
    """The text and the media. Structured content follows as JSON, unless it only repeats them."""
    pieces = [_piece(block) for block in result.content]
    texts = [piece for piece in pieces if isinstance(piece, str)]
    media = [piece for piece in pieces if not isinstance(piece, str)]
    if (data := result.structured_content) is not None and not _repeats(data, result.content):
        texts.append(json.dumps(data, ensure_ascii=False))
    return "\n".join(texts), media


def _piece(block: types.ContentBlock) -> Piece:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ResourceLink):
        return f"[{block.name}]({block.uri}) {block.description or ''}".rstrip()
    if not isinstance(block, types.EmbeddedResource):
        return _media(block.data, block.mime_type)
    if isinstance(block.resource, types.TextResourceContents):
        return block.resource.text
    return _media(block.resource.blob, block.resource.mime_type or "unknown")


def _media(data: str, media_type: str) -> Piece:
    if data and media_type in _IMAGES:
        return ImagePart(data=data, media_type=media_type)
    if data and media_type == "application/pdf":
        return DocumentPart(data=data, media_type=media_type)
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
