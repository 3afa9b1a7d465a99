"""What the model sees of a tool's return value or exception."""

from agentloop.errors import ToolError, logger
from agentloop.tools._json_writer import JsonWriter
from agentloop.tools._search import Found
from agentloop.transcript import MediaPart, TextPart, ToolCallPart, ToolResultPart


def result_of(call: ToolCallPart, value: object) -> ToolResultPart:
    """A return value as the model sees it: text as it is, media as media, the rest as JSON."""
    if isinstance(value, Found):
        return result_of(call, str(value)).model_copy(update={"found_tools": value.names})
    writer = JsonWriter()
    items = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(item, MediaPart | TextPart) for item in items):
        lines = []
        for item in items:
            if isinstance(item, MediaPart):
                writer.media.append(item)
            else:
                lines.append(_text(item.text if isinstance(item, TextPart) else item, writer))
        content = "\n".join(lines)
    else:
        content = _text(value, writer)
    return ToolResultPart(
        call_id=call.id, tool_name=call.tool_name, content=content, media=tuple(writer.media)
    )


def _text(value: object, writer: JsonWriter) -> str:
    return value if isinstance(value, str) else writer.write(value)


def result_of_error(call: ToolCallPart, error: BaseException) -> ToolResultPart:
    """An exception as the model sees it. Only a `ToolError`'s text is meant for the model."""
    if isinstance(error, ToolError):
        return ToolResultPart.failure(call, str(error))
    logger.error("The tool %s failed.", call.tool_name, exc_info=error)
    return ToolResultPart.failure(call, f"The tool failed with {type(error).__name__}.")
