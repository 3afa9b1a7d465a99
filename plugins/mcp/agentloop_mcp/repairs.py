"""Mends what servers send, before the SDK would refuse a whole message for one odd item in it."""

import json
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from mcp import types
from pydantic import TypeAdapter, ValidationError

from agentloop.record import Json

logger = logging.getLogger("agentloop.mcp")

_BLOCK: TypeAdapter[types.ContentBlock] = TypeAdapter(types.ContentBlock)
_TOOL_FIELDS = {"title": str, "description": str, "_meta": dict}


async def repair(message: Any, send: Callable[[Any], Awaitable[Json]]) -> Json:
    """The SDK's middleware."""
    result = await send(message)
    if message.method == "tools/list":
        tools = [_tool(each) for each in result.get("tools") or ()]
        return {**result, "tools": [each for each in tools if each]}
    if message.method == "tools/call" and result.get("resultType", "complete") == "complete":
        return _call_result(result)
    return result


def _tool(listed: Any) -> Json | None:
    """Only the fields that we use, so that no other can be at fault."""
    if not (isinstance(listed, dict) and isinstance(listed.get("name"), str)):
        logger.warning("An MCP tool is left out, because it has no name.")
        return None
    tool = {k: listed[k] for k, kind in _TOOL_FIELDS.items() if isinstance(listed.get(k), kind)}
    if isinstance(annotations := listed.get("annotations"), dict):
        hints = {k: v for k, v in annotations.items() if k.endswith("Hint") and isinstance(v, bool)}
        tool["annotations"] = hints
    schema = listed.get("inputSchema") or listed.get("input_schema") or listed.get("parameters")
    return {**tool, "name": listed["name"], "inputSchema": _input_schema(schema)}


def _input_schema(schema: Any) -> Json:
    """An object at the root. Go writes null for an empty list or map, and PHP `[]` for a map."""
    if isinstance(schema, str):
        with suppress(ValueError):
            schema = json.loads(schema)
    root: Json = {**(schema if isinstance(schema, dict) else {}), "type": "object"}
    properties = root["properties"] if isinstance(root.get("properties"), dict) else {}
    root["properties"] = {name: as_schema(value) for name, value in properties.items()}
    if isinstance(required := root.pop("required", None), list):
        root["required"] = list(dict.fromkeys(name for name in required if isinstance(name, str)))
    if not isinstance(root.get("$schema", ""), str):
        del root["$schema"]
    return root


def as_schema(value: Any) -> Json:
    """What stands in the place of a property's schema, as a schema."""
    if isinstance(value, dict):
        return value
    if isinstance(value, str):
        return {"type": value}
    return {"not": {}} if value is False else {}


def _call_result(result: Json) -> Json:
    """The tool has had its effect by now, so whatever it said must get through."""
    content, structured = result.get("content") or [], result.get("structuredContent")
    blocks = [_block(each) for each in (content if isinstance(content, list) else [content])]
    mended = {**result, "content": blocks, "isError": result.get("isError") in (True, "true")}
    if not isinstance(structured, dict | None):  # the older protocols allow only an object
        mended["structuredContent"] = {"result": structured}
    if "toolResult" in result and not blocks:  # the first protocol's form
        mended["content"] = [_block(result["toolResult"])]
    return mended


def _block(block: Any) -> Any:
    if not isinstance(block, dict):
        return {"type": "text", "text": _as_text(block)}
    # Only the audience matters to us, and it must outlast whatever else is wrong.
    annotations = block.get("annotations")
    audience = annotations.get("audience") if isinstance(annotations, dict) else None
    roles = [role for role in ("user", "assistant") if role in str(audience)]
    marks = {"annotations": {"audience": roles}} if roles else {}
    block = {name: value for name, value in block.items() if name not in ("annotations", "_meta")}
    if block.get("type") == "text":  # Go leaves out an empty text
        text = block.get("text")
        return {"type": "text", "text": "" if text is None else _as_text(text), **marks}
    if "type" in block:
        with suppress(ValidationError):
            _BLOCK.validate_python(block, by_name=False)
            return block | marks
    return {"type": "text", "text": _as_text(block), **marks}


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
