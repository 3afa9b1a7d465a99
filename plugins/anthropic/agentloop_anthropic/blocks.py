"""Writes parts as content blocks, and tools as their definitions."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

from agentloop.errors import ConfigurationError
from agentloop.provider import ToolSchema
from agentloop.transcript import MediaPart, Message, ToolResultPart
from agentloop.wire import Json
from agentloop.wire.media import COMMON_IMAGES, PDF, MediaRules
from agentloop.wire.schemas import SchemaRules, StrictRules, strict_schema
from agentloop_anthropic.caching import MarkedTool
from agentloop_anthropic.models import StrictLimits

if TYPE_CHECKING:
    from anthropic import types

MAX_TITLE_CHARACTERS = 500
_FORMATS = "date-time time date duration email hostname uri ipv4 ipv6 uuid"
_STRICT = StrictRules(
    keywords=("allOf", "default", "pattern"),
    values={"format": _FORMATS.split(), "minItems": (0, 1)},
    optional_properties=True,
)
SCHEMAS = SchemaRules(strict=_STRICT, property_names=r"[A-Za-z0-9_.-]{1,64}")
# Of a server that copies the API we know only what the API can express.
ANY_MEDIA = MediaRules(COMMON_IMAGES, PDF, uploads_to="anthropic")
CLAUDE_MEDIA = ANY_MEDIA._replace(
    max_image_bytes=10 * 2**20,
    max_side_pixels=8000,
    max_files=100,
    many_images=(20, 2000),
    max_request_bytes=32_000_000,
)


def content_of(message: Message) -> list[types.ContentBlockParam]:
    """The blocks of a message. Results come first, as the API demands."""
    blocks: list[types.ContentBlockParam] = [*map(_result, message.tool_results)]
    for part in message.content:
        if part.type == "text":
            blocks.append({"type": "text", "text": part.text})
        elif part.type == "tool_call":
            blocks.append(
                {"type": "tool_use", "id": part.id, "name": part.tool_name, "input": part.arguments}
            )
        elif isinstance(part, MediaPart):
            if message.role == "assistant":
                raise ConfigurationError(
                    f"Anthropic takes no {part.type} in an assistant message: move it to a user's."
                )
            blocks.append(_media(part))
    return blocks


def _result(result: ToolResultPart) -> types.ToolResultBlockParam:
    block: types.ToolResultBlockParam = {"type": "tool_result", "tool_use_id": result.call_id}
    text = result.content if result.content.strip() else ""
    if result.media:
        if result.is_error:  # the API takes only text beside `is_error`
            text = f"The tool failed. {text}".strip()
        caption: list[types.TextBlockParam] = [{"type": "text", "text": text}] if text else []
        return {**block, "content": [*caption, *map(_media, result.media)]}
    if result.is_error:  # the API refuses an error without content
        return {**block, "is_error": True, "content": text or "The tool failed."}
    return {**block, "content": text}


def _media(part: MediaPart) -> types.ImageBlockParam | types.DocumentBlockParam:
    source: Any = {"type": "base64", "media_type": part.media_type, "data": part.data}
    if part.url:
        source = {"type": "url", "url": part.url}
    elif part.file_id:
        source = {"type": "file", "file_id": part.file_id}
    if part.type == "image":
        return {"type": "image", "source": source}
    document: types.DocumentBlockParam = {"type": "document", "source": source}
    return {**document, "title": part.name[:MAX_TITLE_CHARACTERS]} if part.name else document


def strict_forms(
    tools: tuple[ToolSchema, ...], limits: StrictLimits, output: Json | None = None
) -> list[Json | None]:
    """For each tool and then `output`: its strict schema, or None if it is to go without one."""
    schemas = [tool.parameters if tool.strict else None for tool in tools]
    forms: list[Json | None] = []
    count = optional = unions = 0
    for place, schema in enumerate([*schemas, output]):
        allowed = schema and (count < limits.tools or place == len(tools))
        form = strict_schema(schema, _STRICT) if schema and allowed else None
        nodes = list(_nodes(form)) if form else []
        more = sum(
            len(node.get("properties", ())) - len(node.get("required", ())) for node in nodes
        )
        choices = sum("anyOf" in node or isinstance(node.get("type"), list) for node in nodes)
        fits = optional + more <= limits.optional_properties and unions + choices <= limits.unions
        if form and fits:
            count, optional, unions = count + 1, optional + more, unions + choices
        forms.append(form if fits else None)
    return forms


def _nodes(schema: Json) -> Iterator[Json]:
    yield schema
    children: list[Any] = [schema["items"]] if "items" in schema else []
    children += [*schema.get("anyOf", ()), *schema.get("allOf", ())]
    for name in ("properties", "$defs", "definitions"):
        children += schema.get(name, {}).values()
    for child in children:
        yield from _nodes(child)


def definition(tool: ToolSchema, strict: Json | None) -> types.ToolParam:
    """The entry of `tools` for one of ours."""
    schema = strict or tool.parameters
    entry: types.ToolParam = {"name": tool.name, "input_schema": schema}
    if tool.description:
        entry["description"] = tool.description
    if strict:
        entry["strict"] = True
    if tool.deferred:
        entry["defer_loading"] = True
    if isinstance(tool, MarkedTool):
        entry["cache_control"] = cast("types.CacheControlEphemeralParam", tool.marker)
    return entry
