"""Writes parts as content blocks, and tools as their definitions."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

from agentloop.errors import ConfigurationError
from agentloop.provider import ToolSchema
from agentloop.transcript import DocumentPart, ImagePart, Message, ToolResultPart
from agentloop.wire import Json
from agentloop.wire.schemas import StrictRules, strict_schema

if TYPE_CHECKING:
    from anthropic import types

_IMAGE_TYPES: dict[str | None, Literal["image/jpeg", "image/png", "image/gif", "image/webp"]] = {
    "image/jpeg": "image/jpeg",
    "image/jpg": "image/jpeg",
    "image/png": "image/png",
    "image/gif": "image/gif",
    "image/webp": "image/webp",
}
_FORMATS = "date-time time date duration email hostname uri ipv4 ipv6 uuid"
_STRICT = StrictRules(
    keywords=("allOf", "default"),
    values={"format": _FORMATS.split(), "minItems": (0, 1)},
    optional_properties=True,
)
MAX_STRICT_TOOLS = 20
# The API refuses a request whose strict schemas, taken together, leave more choices than this.
MAX_OPTIONAL_PROPERTIES = 24
MAX_UNIONS = 16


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
        elif part.type == "image" or part.type == "document":
            if message.role == "assistant":
                raise ConfigurationError(
                    f"Anthropic takes no {part.type} in an assistant message: move it to a user's."
                )
            blocks.append(_media(part))
    return blocks


def _result(result: ToolResultPart) -> types.ToolResultBlockParam:
    block: types.ToolResultBlockParam = {"type": "tool_result", "tool_use_id": result.call_id}
    text = result.content if result.content.strip() else ""
    if result.is_error:
        block["is_error"] = True
        text = text or "The tool failed."  # the API refuses an error without content
    if result.media:
        caption: list[types.TextBlockParam] = [{"type": "text", "text": text}] if text else []
        block["content"] = [*caption, *map(_media, result.media)]
    else:
        block["content"] = text
    return block


def _media(part: ImagePart | DocumentPart) -> types.ImageBlockParam | types.DocumentBlockParam:
    kind, data = part.media_type, part.data
    if part.url and part.url.startswith("data:"):
        kind, _, data = part.url.removeprefix("data:").partition(";base64,")
    if part.type == "image":
        if data is None:
            return {"type": "image", "source": {"type": "url", "url": part.as_url()}}
        if kind in _IMAGE_TYPES:
            return {
                "type": "image",
                "source": {"type": "base64", "media_type": _IMAGE_TYPES[kind], "data": data},
            }
    elif data is None or kind == "application/pdf":
        document: types.DocumentBlockParam = {
            "type": "document",
            "source": {"type": "url", "url": part.as_url()}
            if data is None
            else {"type": "base64", "media_type": "application/pdf", "data": data},
        }
        return {**document, "title": part.name} if part.name else document
    raise ConfigurationError(
        f"Anthropic takes JPEG, PNG, GIF and WebP images and PDF documents, and this {part.type} "
        f"is {str(kind)[:80]}. Convert it, or send it as text."
    )


def strict_forms(tools: tuple[ToolSchema, ...], output: Json | None = None) -> list[Json | None]:
    """For each tool and then `output`: its strict schema, or None if it is to go without one."""
    schemas = [tool.parameters if tool.strict else None for tool in tools]
    forms: list[Json | None] = []
    count = optional = unions = 0
    for place, schema in enumerate([*schemas, output]):
        allowed = schema and (count < MAX_STRICT_TOOLS or place == len(tools))
        form = strict_schema(schema, _STRICT) if schema and allowed else None
        nodes = list(_nodes(form)) if form else []
        more = sum(
            len(node.get("properties", ())) - len(node.get("required", ())) for node in nodes
        )
        choices = sum("anyOf" in node or isinstance(node.get("type"), list) for node in nodes)
        if form and optional + more <= MAX_OPTIONAL_PROPERTIES and unions + choices <= MAX_UNIONS:
            count, optional, unions = count + 1, optional + more, unions + choices
            forms.append(form)
        else:
            forms.append(None)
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
    schema = strict or {"type": "object", **tool.parameters}
    entry: types.ToolParam = {"name": tool.name, "input_schema": schema}
    if tool.description:
        entry["description"] = tool.description
    if strict:
        entry["strict"] = True
    return entry
