"""Repairs for the rules of Converse that span several messages.

Each gives back the very messages that need no change, so that the kit does not encode them again.
"""

import json
from collections.abc import Iterator
from itertools import count

from agentloop.transcript import MediaPart, Message, Part, StopReason, TextPart
from agentloop_bedrock.blocks import ASSISTANT_FILLER
from agentloop_bedrock.files import MAX_NAME_CHARACTERS, document_name
from agentloop_bedrock.models import Traits

Messages = tuple[Message, ...]

# A cache point finds an earlier entry up to 20 blocks back, and each call and result is a block.
# The margin is for blocks that have no part, such as a hosted call's result.
WIDE_TURN_BLOCKS = 16

_FILLER = Message(role="assistant", content=(TextPart(text=ASSISTANT_FILLER),))


class EndOfCachedPrefix(Message):
    """The last message of the previous request, which is to have its cache point again."""


def with_earlier_entry_marked(messages: Messages) -> Messages:
    """After a wide turn, single out the message at which the last cache entry ends."""
    replies = (n for n in reversed(range(len(messages))) if messages[n].role == "assistant")
    start = next(replies, 0)
    parts = [part for message in messages[start:] for part in message.content]
    files = sum(len(p.media) + 1 for p in parts if p.type == "tool_result" and p.media)
    if not start or len(parts) + files < WIDE_TURN_BLOCKS:
        return messages
    marked = EndOfCachedPrefix.model_construct(**dict(messages[start - 1]))
    return (*messages[: start - 1], marked, *messages[start:])


def with_results_apart(messages: Messages, traits: Traits) -> Messages:
    """Keep a prompt from being merged into a turn of results that may not hold it."""
    kept: list[Message] = []
    after_results = False
    for message in messages:
        if message.role == "assistant":
            after_results = after_results and all(map(_is_left_out, message.content))
        else:
            if after_results and any(p.type not in traits.beside_results for p in message.content):
                kept.append(_FILLER)
                after_results = False
            after_results = after_results or bool(message.tool_results)
        kept.append(message)
    return tuple(kept)


def _is_left_out(part: Part) -> bool:
    return part.type == "thinking" or (part.type == "text" and not part.text.strip())


def with_tools_as_text(messages: Messages) -> Messages:
    """For a request that offers no tools, since the API then takes no call or result either."""
    return tuple(map(_with_tools_as_text, messages))


def _with_tools_as_text(message: Message) -> Message:
    if not any(p.type in ("tool_call", "tool_result", "hosted_tool") for p in message.content):
        return message
    content = tuple(piece for part in message.content for piece in _told(part))
    ending = StopReason.END_TURN if message.tool_calls else message.stop_reason
    return message.model_copy(update={"content": content, "origin": None, "stop_reason": ending})


def _told(part: Part) -> Iterator[Part]:
    if part.type == "tool_call":
        arguments = json.dumps(part.arguments, ensure_ascii=False)
        yield TextPart(text=f"[Used {part.tool_name}: {arguments}]\n")
    elif part.type == "tool_result":
        outcome = "Error from" if part.is_error else "Result of"
        yield TextPart(text=f"[{outcome} {part.tool_name}]\n{part.content}\n")
        yield from part.media
    else:
        yield part


def with_distinct_document_names(messages: Messages) -> Messages:
    """The API refuses a request in which two documents have one name."""
    taken: set[str] = set()

    def named(file: MediaPart) -> MediaPart:
        if file.type != "document":
            return file
        usual = name = document_name(file.name)
        numbers = count(2)
        while name.lower() in taken:
            name = f"{usual[: MAX_NAME_CHARACTERS - 10].strip()} ({next(numbers)})"
        taken.add(name.lower())
        return file if name == usual else file.model_copy(update={"name": name})

    def renamed(part: Part) -> Part:
        if part.type == "tool_result" and part.media:
            return part.model_copy(update={"media": tuple(map(named, part.media))})
        return named(part) if part.type == "document" else part

    def repaired(message: Message) -> Message:
        content = tuple(map(renamed, message.content))
        unchanged = content == message.content
        return message if unchanged else message.model_copy(update={"content": content})

    return tuple(repaired(m) if m.role == "user" else m for m in messages)
