"""A hook that shortens what is sent once a conversation outgrows the model's context.

The transcript stays whole. A shortening halves the request and then stays as it is, so later
requests only add to it: prompt caches hit again, and reasoning stays bound to what precedes it.
"""

import json
import sys
from collections import OrderedDict
from collections.abc import Awaitable, Sequence
from itertools import dropwhile, takewhile
from threading import Lock
from typing import NamedTuple

from agentloop._tokens import message_tokens, request_tokens
from agentloop.agent import Agent
from agentloop.errors import ContextLengthExceeded, ProviderError
from agentloop.hooks import hookimpl
from agentloop.loop import with_results_cut
from agentloop.provider import ModelRequest, ModelResponse
from agentloop.summary import ConversationContext
from agentloop.tools import CORRECTION
from agentloop.transcript import Message, Part, TextPart, checksum

CONVERSATIONS_REMEMBERED = 10_000
MIN_CUT = 500
CLEARED = "[The call finished. Its result was removed to save room.]"
DROPPED = "[Earlier exchanges were removed to save room.]"
SUMMARISE = (
    "Summarise this part of a conversation for the assistant that will continue it. Keep every "
    "fact, decision, id and finished action that may matter later. Reply with the summary only."
)


class _Cut(NamedTuple):
    """Messages from 1 up to `dropped` are replaced by `note`; results before `cleared` go, and
    the others are cut at `longest` characters."""

    dropped: int = 1
    cleared: int = 0
    note: str = DROPPED
    longest: int = sys.maxsize


class _Memory:
    """What is known of one conversation."""

    cut = _Cut()
    proof: list[int] | None = None
    overflowed = False
    guessed = 1
    tokens_per_guess = 1.0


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
        self._memories: OrderedDict[str, _Memory] = OrderedDict()
        self._lock = Lock()

    def _memory(self, context: ConversationContext) -> _Memory:
        with self._lock:
            memory = self._memories.setdefault(context.conversation_id, _Memory())
            self._memories.move_to_end(context.conversation_id)
            if len(self._memories) > CONVERSATIONS_REMEMBERED:
                self._memories.popitem(last=False)
        return memory

    @hookimpl
    def prepare_request(
        self, request: ModelRequest, context: ConversationContext
    ) -> ModelRequest | Awaitable[ModelRequest]:
        """Apply the conversation's cut, after deepening it if need be."""
        memory = self._memory(context)
        if memory.proof != _proof(request.messages, memory.cut):  # another history, same id
            memory.cut = _Cut()
        cut = memory.cut
        if memory.overflowed:
            cut, memory.overflowed = self._after_overflow(request, cut), False
        elif self._limit:
            room = self._limit / memory.tokens_per_guess
            if request_tokens(_shortened(request, cut)) > room:
                cut = self._deepen(request, cut, room / 2)
        if self._summariser and cut.dropped > memory.cut.dropped:
            return self._summarise(self._summariser, request, memory, cut)
        return self._apply(request, memory, cut)

    @hookimpl
    def on_response(self, response: ModelResponse, context: ConversationContext) -> None:
        """Correct our guesses by what the provider counted."""
        memory = self._memory(context)
        if counted := response.usage.total_input_tokens:
            memory.tokens_per_guess = min(max(counted / memory.guessed, 0.5), 4.0)

    @hookimpl
    def recover(
        self, request: ModelRequest, error: ProviderError, context: ConversationContext
    ) -> bool:
        """After an overflow, try again with half as much, if anything is left to take out."""
        if not isinstance(error, ContextLengthExceeded):
            return False
        shorter = _shortened(request, self._after_overflow(request, _Cut()))
        memory = self._memory(context)
        memory.overflowed = request_tokens(shorter) < request_tokens(request)
        return memory.overflowed

    def _deepen(self, request: ModelRequest, cut: _Cut, target: float) -> _Cut:
        """The gentlest further cut that reaches `target`, or else the deepest there is."""
        messages = request.messages
        excess = request_tokens(_shortened(request, cut)) - target
        starts = [n for n, message in enumerate(messages) if message.role == "assistant"]
        # The last exchange stays, since the model has yet to answer its results.
        last = len(messages) if _is_prompt(messages[-1]) else max(starts, default=1)
        for n in range(max(cut.cleared, cut.dropped), 0 if self._summariser else last):
            if excess > 0:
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
        # The last results alone are too much. The model gets their start, or it would ask again.
        lengths = [len(result.content) for result in request.messages[-1].tool_results]
        longest = min(cut.longest, max(lengths, default=cut.longest))
        return cut._replace(longest=max(longest // 2, MIN_CUT))

    async def _summarise(
        self, summariser: Agent, request: ModelRequest, memory: _Memory, cut: _Cut
    ) -> ModelRequest:
        going = _shortened(
            request.model_copy(update={"messages": request.messages[: cut.dropped]}), memory.cut
        )
        story = [f"{m.role}: {_told(part)}" for m in going.messages for part in m.content]
        summary = await _summary_of("\n".join(story), summariser)
        note = f"[Earlier exchanges were replaced by this summary.]\n{summary}"
        return self._apply(request, memory, cut._replace(note=note))

    def _apply(self, request: ModelRequest, memory: _Memory, cut: _Cut) -> ModelRequest:
        memory.cut, memory.proof = cut, _proof(request.messages, cut)
        request = _shortened(request, cut)
        memory.guessed = max(request_tokens(request), 1) if self._limit else 1
        return request


async def _summary_of(story: str, summariser: Agent) -> str:
    try:
        return await summariser.arun(f"{SUMMARISE}\n\n{story}")
    except ContextLengthExceeded:
        if (middle := len(story) // 2) < MIN_CUT:
            raise
    halves = story[:middle], story[middle:]
    return "\n".join([await _summary_of(half, summariser) for half in halves])


def _proof(messages: Sequence[Message], cut: _Cut) -> list[int]:
    """Tells whether a history is still the one that a cut was made in."""
    return [checksum(m.content) for m in (*messages[:1], *messages[cut.dropped - 1 : cut.dropped])]


def _is_prompt(message: Message) -> bool:
    is_ours = message.tool_results or message.text.startswith(CORRECTION)
    return message.role == "user" and not is_ours


def _cleared(message: Message) -> Message:
    def bare(part: Part) -> Part:
        if part.type == "tool_result" and (len(part.content) > 4 * len(CLEARED) or part.media):
            return part.model_copy(update={"content": CLEARED, "media": ()})
        return part

    if not message.tool_results:
        return message
    return message.model_copy(update={"content": tuple(map(bare, message.content))})


def _kept(messages: Sequence[Message], cut: _Cut) -> list[Message]:
    numbered = enumerate(messages[cut.dropped :], cut.dropped)
    return [
        _cleared(message) if n < cut.cleared else with_results_cut(message, cut.longest)
        for n, message in numbered
    ]


def _shortened(request: ModelRequest, cut: _Cut) -> ModelRequest:
    if cut == _Cut():
        return request
    first, *gone = request.messages[: cut.dropped]
    if gone:
        latest = takewhile(_is_prompt, dropwhile(lambda m: not _is_prompt(m), reversed(gone)))
        prompt = [part for message in reversed(list(latest)) for part in message.content]
        first = Message(role="user", content=(*first.content, TextPart(text=cut.note), *prompt))
    return request.model_copy(update={"messages": (first, *_kept(request.messages, cut))})


def _told(part: Part) -> str:
    if part.type == "tool_call":
        return f"calls {part.tool_name} {json.dumps(part.arguments, ensure_ascii=False)}"
    if part.type == "tool_result":
        return f"{part.tool_name} {'failed' if part.is_error else 'returned'} {part.content}"
    if part.type == "hosted_tool":
        return f"used {part.kind} {part.output}"
    return part.text if part.type == "text" else f"[{part.type}]"
