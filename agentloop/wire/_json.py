"""Reads a server's JSON, which may have any size and shape.

It is refused by what it would cost to parse: three bytes can stand for an object of eighty.
"""

import math
from typing import Any

from pydantic_core import from_json

from agentloop.wire.http._failures import past_limit

MAX_VALUES = 2_000_000
MAX_VALUES_IN_A_STREAM = 8_000_000
MAX_TOOL_CALLS = 20_000  # each costs far more to check and run than to parse
MAX_DEPTH = 200  # pydantic's

_ESCAPED_MARKS = (rb"\u002c", rb"\u002C", rb"\u005b", rb"\u005B", rb"\u007b", rb"\u007B")


def check_values(text: bytes) -> int:
    """Count the values that `text` can hold at most, and refuse too many.

    Marks inside strings count too, because arguments and typed answers are parsed a second time.
    """
    count = text.count(b",") + text.count(b"[") + text.count(b"{")
    if rb"\u00" in text:
        count += sum(map(text.count, _ESCAPED_MARKS))
    if count > MAX_VALUES:
        raise past_limit(f"The reply holds more than {MAX_VALUES:,} JSON values.")
    return count


def value_at(value: Any, *path: str) -> Any:
    """What stands at a path of field names, or None if the JSON has another shape."""
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def text_at(value: Any, *path: str) -> str | None:
    """As `value_at`, for text that is not empty."""
    found = value_at(value, *path)
    return found if isinstance(found, str) and found else None


def count_at(value: Any, *path: str) -> int | None:
    """As `value_at`, for a count of tokens. One that makes no sense should not cost the reply."""
    try:
        number = float(value_at(value, *path))
    except (TypeError, ValueError, OverflowError):
        return None
    return int(number) if 0 <= number < math.inf else None


class JsonReader:
    """Parses one reply, or each event of one stream."""

    def __init__(self) -> None:
        self._values = 0

    def parse(self, text: bytes) -> Any:
        """The value. Raises `ValueError` if `text` is no JSON."""
        self._values += check_values(text)
        if self._values > MAX_VALUES_IN_A_STREAM:
            raise past_limit(f"The stream holds more than {MAX_VALUES_IN_A_STREAM:,} JSON values.")
        try:
            return from_json(text)
        except ValueError as error:
            if "recursion limit" in str(error):  # pydantic has no class for this
                raise past_limit(f"The reply is nested more than {MAX_DEPTH} deep.") from None
            raise
