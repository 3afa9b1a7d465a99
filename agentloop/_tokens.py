"""Guesses how many tokens a request holds, where no tokenizer is at hand."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar
from weakref import ref

from pydantic_core import to_json

from agentloop.provider import ModelRequest
from agentloop.transcript import MediaPart, Message, Part

BYTES_PER_TOKEN = 4
TOKENS_PER_ATTACHMENT = 1500

T = TypeVar("T")


def once_per_message(function: Callable[[Message], T]) -> Callable[[Message], T]:
    """Remember what `function` gives for as long as the message lives, which it must not refer to.

    Each request of a run repeats the messages of the last, so without this a run is quadratic.
    """
    known: dict[int, tuple[object, T]] = {}

    @wraps(function)
    def remembering(message: Message) -> T:
        if (key := id(message)) not in known:
            known[key] = ref(message, lambda _: known.pop(key, None)), function(message)
        return known[key][1]

    return remembering


@once_per_message
def message_tokens(message: Message) -> int:
    """A guess for one message."""
    return sum(map(_part_tokens, message.content))


def request_tokens(request: ModelRequest) -> int:
    """A guess for all of a request's input."""
    fixed = len(to_json([request.system, request.without_deferred().tools])) // BYTES_PER_TOKEN
    return fixed + sum(map(message_tokens, request.messages))


def _part_tokens(part: Part) -> int:
    if isinstance(part, MediaPart):
        return TOKENS_PER_ATTACHMENT
    if part.type == "tool_result":
        text_tokens = len(part.content.encode()) // BYTES_PER_TOKEN
        return 10 + text_tokens + TOKENS_PER_ATTACHMENT * len(part.media)
    return len(part.model_dump_json(exclude_defaults=True).encode()) // BYTES_PER_TOKEN
