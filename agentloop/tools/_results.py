"""What the model sees of a tool's return value or exception."""

import json

from pydantic_core import to_json, to_jsonable_python

from agentloop.errors import ToolError, logger
from agentloop.transcript import DocumentPart, ImagePart, ToolCallPart, ToolResultPart


def result_of(call: ToolCallPart, value: object) -> ToolResultPart:
    """A return value as the model sees it: text as it is, media as media, the rest as JSON."""
    media: list[ImagePart | DocumentPart] = []
    if not isinstance(value, str):
        items = value if isinstance(value, list | tuple) else [value]
        if media := [item for item in items if isinstance(item, ImagePart | DocumentPart)]:
            rest = [item for item in items if not isinstance(item, ImagePart | DocumentPart)]
            value = "\n".join(map(_text, rest))
    return ToolResultPart(
        call_id=call.id, tool_name=call.tool_name, content=_text(value), media=tuple(media)
    )


def _text(value: object) -> str:
    if isinstance(value, str):
        return value
    try:
        try:
            return to_json(value, inf_nan_mode="strings", fallback=str).decode()
        except ValueError:  # pydantic refuses the lone surrogates that file names can hold
            return json.dumps(value, default=lambda item: to_jsonable_python(item, fallback=str))
    except (ValueError, TypeError, RecursionError) as error:
        logger.error("A tool returned a %s that cannot be written as JSON.", type(value).__name__)
        raise ToolError("The tool ran, but its result cannot be written as JSON.") from error


def result_of_error(call: ToolCallPart, error: Exception) -> ToolResultPart:
    """An exception as the model sees it. Only a `ToolError`'s text is meant for the model."""
    if isinstance(error, ToolError):
        return ToolResultPart.failure(call, str(error))
    logger.error("The tool %s failed.", call.tool_name, exc_info=error)
    return ToolResultPart.failure(call, f"The tool failed with {type(error).__name__}.")
