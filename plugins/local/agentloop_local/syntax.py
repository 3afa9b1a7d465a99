"""The forms in which models write tool calls."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from agentloop.transcript import ToolCallPart
from agentloop.wire import Json, tool_call

_NAME = re.compile(r'"name"\s*:\s*"([^"]*)"')


class Syntax(NamedTuple):
    """A call is a JSON object between `opener` and `closer`.

    Attributes:
        opener: Empty if the call is the whole reply. A turn then holds only one.
        key: The field that holds the arguments.
        listed: Whether a turn's calls stand in one JSON array.
    """

    opener: str
    closer: str = ""
    key: str = "arguments"
    listed: bool = False

    def writes(self, text: str, name: str) -> bool:
        """Whether `text` holds a call of the tool `name` in this form."""
        start = re.escape(self.opener) + (r"\s*\[" if self.listed else r"\s*")
        return re.search(rf'{start}\{{"name":\s*"{name}",\s*"{self.key}"', text) is not None

    def schema(self, names: Sequence[str]) -> Json:
        """The JSON Schema of what follows `opener`, for tools of these names."""
        arguments = {"type": "object", "additionalProperties": True}
        properties = {"name": {"enum": list(names)}, self.key: arguments}
        call = {"type": "object", "properties": properties, "required": list(properties)}
        return {"type": "array", "items": call, "minItems": 1} if self.listed else call

    def read(self, markup: str) -> Iterator[ToolCallPart]:
        """The calls in the rest of a reply, after its first opener. There is at least one."""
        position = 0
        while True:
            position = len(markup) - len(markup[position:].lstrip())
            try:  # JSON finds the end, because an argument may hold the closer
                value, position = json.JSONDecoder().raw_decode(markup, position)
            except (ValueError, RecursionError):
                yield _unparsed(markup[position:].strip().removesuffix(self.closer))
                return
            yield from map(_call, value if isinstance(value, list) and value else [value])
            if not self.opener or (position := markup.find(self.opener, position)) < 0:
                return
            position += len(self.opener)


NATIVE = (
    Syntax("<tool_call>", "</tool_call>"),  # Qwen and Hermes
    Syntax("[TOOL_CALLS]", listed=True),  # Mistral
    Syntax("", key="parameters"),  # Llama 3
)
PROMPTED = Syntax("<tool_call>", "</tool_call>", listed=True)
"""What we ask for when a template has no tools. SmolLM2 was trained on it."""


def _call(item: Any) -> ToolCallPart:
    if isinstance(item, dict) and isinstance(item.get("name"), str):
        # Arguments under some other key must not make the tool run with its defaults.
        keys = item.keys() - {"name", "id", "type"}
        if keys in (set(), {"arguments"}, {"parameters"}):
            arguments = item[keys.pop()] if keys else None
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            return tool_call(None, item["name"], text, set())
    return _unparsed(json.dumps(item))


def _unparsed(text: str) -> ToolCallPart:
    name = match[1] if (match := _NAME.search(text)) else ""
    return tool_call(None, name, None, set()).model_copy(update={"unparsed": text})
