"""A hook that says when the prompt cache stops hitting, and which part of the request changed.

It keeps checksums in the transcript's notes, so the two requests may come from different
processes. It shows no content.
"""

import zlib
from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise

from pydantic_core import to_json

from agentloop._tokens import once_per_message
from agentloop.errors import logger
from agentloop.hooks import hookimpl
from agentloop.provider import ModelRequest
from agentloop.record import Json, Record
from agentloop.transcript import Charge, Message, Transcript, checksum

__all__ = ["CacheMiss", "CacheWatch"]

NOTE = "cache_watch"
# Some models cache nothing shorter.
MIN_TOKENS = 4096

_OPTIONS = {"tool_choice", "parallel_tool_calls", "reasoning_effort", "output_schema", "extra_body"}


class CacheMiss(Record):
    """A model call that read less than half of what the call before it had left in the cache.

    Attributes:
        call: Which of the conversation's answered model calls it was, from 1.
        changed: Some of "model", "tools", "system prompt" and "options", and the first messages
            that differ, counted from 1, as in "message 3" or "messages 9 to 16". If it is empty,
            the entry had expired, or the provider did not keep or find it.
    """

    conversation_id: str | None
    call: int
    read_tokens: int
    expected_tokens: int
    changed: tuple[str, ...]

    def __str__(self) -> str:
        cause = f"Changed: {', '.join(self.changed)}." if self.changed else "Nothing had changed."
        return (
            f"Call {self.call} of the conversation {self.conversation_id!r} read "
            f"{self.read_tokens:,} of {self.expected_tokens:,} tokens from the cache. {cause}"
        )


class CacheWatch:
    """Reports each `CacheMiss` as the next request is prepared. Make it the last of the hooks.

    Args:
        on_miss: Is given each miss, which is otherwise logged as a warning.
    """

    def __init__(self, on_miss: Callable[[CacheMiss], object] | None = None) -> None:
        self._on_miss = on_miss or (lambda miss: logger.warning("%s", miss))

    @hookimpl(trylast=True)
    def prepare_request(self, request: ModelRequest, transcript: Transcript, notes: Json) -> None:
        """Judge the last call, and note how this request differs from that call's."""
        calls = [each for each in transcript.charges if _is_own_answer(each)]
        digests = list(accumulate(map(_digest, request.messages), _chained, initial=0))
        parts, changed = _fixed_parts(request), list[str]()
        if last := notes.get(NOTE):
            if len(calls) == last["calls"]:  # that request got no answer, and left no entry
                changed = last["changed"]
            elif len(calls) == last["calls"] + 1 > 1:
                self._judge(calls, last["changed"], transcript.conversation_id)
            differing = [name for name in parts if parts[name] != last["parts"].get(name)]
            changed = [*changed, *differing, *_changed_messages(last["messages"], digests)]
        notes[NOTE] = {
            "calls": len(calls),
            "parts": parts,
            "messages": [[count, digests[count]] for count in _checkpoints(len(request.messages))],
            "changed": list(dict.fromkeys(changed)),
        }

    def _judge(self, calls: list[Charge], changed: list[str], conversation_id: str | None) -> None:
        before, last = calls[-2:]
        expected = min(before.usage.total_input_tokens, last.usage.total_input_tokens)
        read = last.usage.cache_read_tokens
        if read is None or expected < MIN_TOKENS or read >= expected / 2:
            return
        same_model = (before.provider, before.model) == (last.provider, last.model)
        miss = CacheMiss(
            conversation_id=conversation_id,
            call=len(calls),
            read_tokens=read,
            expected_tokens=expected,
            changed=tuple(changed) if same_model else ("model", *changed),
        )
        try:
            self._on_miss(miss)
        except Exception:  # it only watches, and must not end the run
            logger.exception("on_miss of CacheWatch failed.")


def _is_own_answer(charge: Charge) -> bool:
    return charge.outcome != "failed" and not charge.sub_agent


def _fixed_parts(request: ModelRequest) -> dict[str, int]:
    parts = {
        "tools": [request.without_deferred().tools, request.hosted_tools],
        "system prompt": request.system,
        "options": request.model_dump(include=_OPTIONS),
    }
    return {name: zlib.crc32(to_json(part, fallback=str)) for name, part in parts.items()}


@once_per_message
def _digest(message: Message) -> int:
    return checksum(message.content)


def _chained(so_far: int, digest: int) -> int:
    return zlib.crc32(digest.to_bytes(4), so_far)


def _checkpoints(length: int) -> list[int]:
    """After how many messages to keep a checksum: a few, closest together at both ends."""
    steps = [2**power for power in range(length.bit_length())]
    return sorted({0, length, *steps, *(length - step for step in steps)})


def _changed_messages(checkpoints: list[list[int]], digests: list[int]) -> Iterator[str]:
    for (start, _), (end, digest) in pairwise(checkpoints):
        if end >= len(digests) or digests[end] != digest:
            yield f"message {end}" if end == start + 1 else f"messages {start + 1} to {end}"
            return
