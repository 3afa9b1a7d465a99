"""A hook that shortens what is sent once a conversation outgrows the model's context.

The messages stay whole. A shortening halves the request and is then kept in the transcript's notes,
so later requests only add to it, in any process: prompt caches hit again, and reasoning stays bound
to what precedes it.
"""

import json
from collections.abc import Awaitable, Sequence
from typing import NamedTuple

from agentloop._tokens import message_tokens, once_per_message, request_tokens
from agentloop.agent import Agent
from agentloop.errors import ContextLengthExceeded, ProviderError
from agentloop.hooks import hookimpl
from agentloop.loop import COMPACTION_NOTE, with_results_cut
from agentloop.provider import ModelRequest
from agentloop.record import Json
from agentloop.transcript import Message, Part, TextPart, Transcript, checksum
from agentloop.transcript._entries import last_reply_charge

__all__ = ["Compaction"]

OVERFLOW_NOTE = "overflowed"
MIN_CUT = 500
CLEARED = "[The call finished. Its result was removed to save room.]"
DROPPED = "[Earlier exchanges were removed to save room.]"
SUMMARISE = (
    "Summarise this part of a conversation for the assistant that will continue it. Keep every "
    "fact, decision, id and finished action that may matter later. Reply with the summary only."
)


class _Cut(NamedTuple):
    """How a request is shortened.

    Attributes:
        dropped: The messages from 1 up to this one are replaced by `note`.
        cleared: The messages before this one lose their results.
        longest: For single messages, their place and the characters that each result keeps.
    """

    dropped: int = 1
    cleared: int = 0
    note: str = DROPPED
    longest: Sequence[Sequence[int]] = ()


class Compaction:
    """Shortens requests by whole exchanges: on an overflow, and before one if told the limit.

    The first message and the latest prompt are always sent.

    Args:
        max_input_tokens: Shorten any request that would be larger. Leave room for the reply.
        summariser: Writes a summary of the exchanges that go, as a sub-agent. Without it, old tool
            results are cleared first, and then old exchanges are left out.
    """

    def __init__(
        self, max_input_tokens: int | None = None, summariser: Agent | None = None
    ) -> None:
        self._limit, self._summariser = max_input_tokens, summariser

    # Last, so that the summariser reads only what the other hooks would let the model read.
    @hookimpl(trylast=True)
    def prepare_request(
        self, request: ModelRequest, transcript: Transcript, notes: Json
    ) -> ModelRequest | Awaitable[ModelRequest]:
        """Apply the conversation's cut, after deepening it if need be."""
        if request.messages[0].generated:  # the agent that handed over has one of us too
            return request
        before = _saved_cut(notes, request.messages)
        cut, shortened = before, _shortened(request, before)
        # A cut that was made for this very request has not been answered, and so not counted.
        is_fresh = notes.get(COMPACTION_NOTE, {}).get("messages") == len(request.messages)
        if notes.pop(OVERFLOW_NOTE, False):
            cut = self._after_overflow(request, cut)
        elif self._limit and not is_fresh:
            size = request_tokens(shortened)
            room = self._limit / _tokens_per_guess(shortened, size, transcript)
            cut = self._deepen(request, cut, room / 2) if size > room else cut
        if cut == before:
            return shortened
        if self._summariser and cut.dropped > before.dropped:
            return _summarised(self._summariser, request, before, cut, notes)
        return _save_cut(request, before, cut, notes)

    @hookimpl
    def recover(self, request: ModelRequest, error: ProviderError, notes: Json) -> bool:
        """After an overflow, try again with half as much, if anything is left to take out."""
        if not isinstance(error, ContextLengthExceeded):
            return False
        shorter = _shortened(request, self._after_overflow(request, _Cut()))
        if can_shorten := request_tokens(shorter) < request_tokens(request):
            notes[OVERFLOW_NOTE] = True
        return can_shorten

    def _deepen(self, request: ModelRequest, cut: _Cut, target: float) -> _Cut:
        """The gentlest further cut that reaches `target`, or else the deepest there is."""
        messages = request.messages
        excess = request_tokens(_shortened(request, cut)) - target
        starts = [n for n, message in enumerate(messages) if message.role == "assistant"]
        # The last exchange stays while the model has yet to read its results, which a message
        # from the user may follow.
        last = max(starts, default=1)
        if starts and messages[-1].written_by_user and not messages[last].tool_calls:
            last = len(messages)
        if not self._summariser:  # which needs the results, to summarise them
            for n in range(max(cut.cleared, cut.dropped), last):
                if excess <= 0:
                    break
                excess -= message_tokens(messages[n]) - message_tokens(_cleared(messages[n]))
                cut = cut._replace(cleared=n + 1)
        for end in [n for n in starts if cut.dropped < n < last] + [last]:
            if excess > 0 and end > cut.dropped:
                excess -= sum(map(message_tokens, _kept(messages[:end], cut)))
                cut = cut._replace(dropped=end)
        return cut

    def _after_overflow(self, request: ModelRequest, cut: _Cut) -> _Cut:
        size = request_tokens(_shortened(request, cut))
        deeper = self._deepen(request, cut, size / 2)
        if request_tokens(_shortened(request, deeper)) < size:
            return deeper
        # The last results alone are too much. The model gets part of them, or it would ask again.
        messages, limits = request.messages, _limits(cut)
        place = max((n for n, each in enumerate(messages) if not each.written_by_user), default=0)
        lengths = [len(result.content) for result in messages[place].tool_results]
        longest = limits.get(place) or max(lengths, default=0)
        if longest <= MIN_CUT and messages[-1].written_by_user:
            return cut._replace(dropped=len(messages))  # so that a new prompt can always be asked
        if longest:
            limits[place] = max(longest // 2, MIN_CUT)
        return cut._replace(longest=[[n, limit] for n, limit in limits.items() if n >= cut.cleared])


def _limits(cut: _Cut) -> dict[int, int]:
    return {pair[0]: pair[1] for pair in cut.longest}


def _saved_cut(notes: Json, messages: Sequence[Message]) -> _Cut:
    if saved := notes.get(COMPACTION_NOTE):
        if saved["proof"] == _checksums(messages, cut := _Cut(**saved["cut"])):
            return cut
        del notes[COMPACTION_NOTE]  # the history was forked or edited
    return _Cut()


def _save_cut(request: ModelRequest, before: _Cut, cut: _Cut, notes: Json) -> ModelRequest:
    tokens_before = request_tokens(_shortened(request, before))
    shortened = _shortened(request, cut)
    notes[COMPACTION_NOTE] = {
        "cut": cut._asdict() | {"longest": list(cut.longest)},
        "proof": _checksums(request.messages, cut),
        "messages": len(request.messages),
        "tokens": [tokens_before, request_tokens(shortened)],
    }
    return shortened


def _tokens_per_guess(request: ModelRequest, size: int, transcript: Transcript) -> float:
    """Corrects our guesses by what the provider counted for the request behind the last reply."""
    charge = last_reply_charge(transcript.charges)
    if charge is None or not charge.usage.total_input_tokens:
        return 1.0
    for message in reversed(request.messages):
        size -= message_tokens(message)
        if message.role == "assistant":
            ratio = charge.usage.total_input_tokens / max(size, 1)
            # A count far below any tokenizer's is not of this request, and says nothing.
            return min(max(ratio, 0.5), 4.0) if ratio > 0.1 else 1.0
    return 1.0


async def _summarised(
    summariser: Agent, request: ModelRequest, before: _Cut, cut: _Cut, notes: Json
) -> ModelRequest:
    dropped = request.model_copy(update={"messages": request.messages[: cut.dropped]})
    lines = [
        f"{m.role}: {_as_text(part)}"
        for m in _shortened(dropped, before).messages
        for part in m.content
    ]
    summary = await _summary_of("\n".join(lines), summariser)
    note = f"[Earlier exchanges were replaced by this summary.]\n{summary}"
    return _save_cut(request, before, cut._replace(note=note), notes)


async def _summary_of(text: str, summariser: Agent) -> str:
    try:
        return await summariser.arun(f"{SUMMARISE}\n\n{text}")
    except ContextLengthExceeded:
        if (middle := len(text) // 2) < MIN_CUT:
            raise
    halves = text[:middle], text[middle:]
    return "\n".join([await _summary_of(half, summariser) for half in halves])


def _checksums(messages: Sequence[Message], cut: _Cut) -> list[int]:
    """Tells whether a history is still the one that a cut was made in."""
    ends = 1, cut.dropped, cut.cleared, *(place + 1 for place in _limits(cut))
    return [
        checksum(message.content) for end in ends for message in messages[max(end - 1, 0) : end]
    ]


def _cleared(message: Message) -> Message:
    return _without_results(message) or message


@once_per_message
def _without_results(message: Message) -> Message | None:
    def bare(part: Part) -> Part:
        if part.type == "tool_result" and (len(part.content) > 4 * len(CLEARED) or part.media):
            return part.model_copy(update={"content": CLEARED, "media": ()})
        return part

    if not message.tool_results:
        return None
    return message.model_copy(update={"content": tuple(map(bare, message.content))})


def _kept(messages: Sequence[Message], cut: _Cut) -> list[Message]:
    whole_from = max(cut.dropped, cut.cleared)
    kept = [*map(_cleared, messages[cut.dropped : whole_from]), *messages[whole_from:]]
    for place, longest in cut.longest:
        if whole_from <= place < len(messages):
            kept[place - cut.dropped] = with_results_cut(messages[place], longest)
    return kept


def _latest_task(messages: Sequence[Message]) -> list[Part]:
    """The last prompt, with any that the user wrote since the answer before it, as in steering."""
    prompts: list[Message] = []
    for message in reversed(messages):
        if message.written_by_user:
            prompts.append(message)
        elif prompts and message.role == "assistant" and not message.tool_calls:
            break
    return [part for message in reversed(prompts) for part in message.content]


@once_per_message
def _head_cache(first: Message) -> list[tuple[object, tuple[Message, ...]]]:
    """For the conversation that begins so: what was last shortened, and the result."""
    return []


def _shortened(request: ModelRequest, cut: _Cut) -> ModelRequest:
    """While a cut holds, it gives the very same messages, so that none is encoded again."""
    if cut == _Cut():
        return request
    messages, last = request.messages, _head_cache(request.messages[0])
    end = max(cut.dropped, cut.cleared, *(place + 1 for place in _limits(cut)))
    source = cut.dropped, cut.cleared, cut.note, _limits(cut), messages[1:end]
    head = next((head for known, head in last if known == source), None)
    if head is None:
        head = (*_opening(messages, cut), *_kept(messages[:end], cut))
        last[:] = [(source, head)]
    first = () if cut.dropped > 1 else messages[:1]
    return request.model_copy(update={"messages": (*first, *head, *messages[end:])})


def _opening(messages: Sequence[Message], cut: _Cut) -> list[Message]:
    """What stands for the first message and those that were dropped, if any were."""
    if cut.dropped == 1:
        return []
    task = _latest_task(messages[1 : cut.dropped])
    content = (*messages[0].content, TextPart(text=cut.note), *task)
    return [Message(role="user", content=content, generated=True)]


def _as_text(part: Part) -> str:
    if part.type == "tool_call":
        return f"calls {part.tool_name} {json.dumps(part.arguments, ensure_ascii=False)}"
    if part.type == "tool_result":
        return f"{part.tool_name} {'failed' if part.is_error else 'returned'} {part.content}"
    if part.type == "hosted_tool":
        return f"used {part.kind} {part.output}"
    return part.text if part.type == "text" else f"[{part.type}]"
