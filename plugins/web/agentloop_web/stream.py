"""Turns the changes in a chat into one client's events.

A stream compares the chat's state with what it has sent, and holds no queue. So a slow client costs
no memory and delays no run, and the run may be here, on another server, or have moved between them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

from pydantic_core import from_json

from agentloop.events import Delta, TextDelta, ToolCallDelta
from agentloop.record import well_formed
from agentloop.transcript import Message, StopReason, Transcript
from agentloop_web import view
from agentloop_web.state import PAUSED, UNAVAILABLE, ChatState, Draft
from agentloop_web.view import Block, Call, SubAgentText


@dataclass
class Span:
    """The part of a conversation that a stream sends.

    Attributes:
        start: The index of its first message, or the id of a prompt that may still be unread.
        last_prompt: It ends with the answer to this prompt. Without one, it ends with the run.
        follows_history: The client is given all that comes before `start`, whose last calls may
            still change.
    """

    start: int | str
    last_prompt: str | None = None
    follows_history: bool = False


class Writer(Protocol):
    """Writes each change in one protocol, as server-sent events in `output`."""

    output: list[str]

    def begin(self, transcript: Transcript, index: int) -> None:
        """The stream starts with the message at `index`."""

    def begin_answer(self, transcript: Transcript, index: int) -> None:
        """The run has read the prompt at `index`."""

    def begin_reply(self, id: str) -> None:
        """The model begins a reply."""

    def open(self, block: Block) -> None:
        """A block of the reply begins."""

    def add(self, block: Block, text: str) -> None:
        """An open block has more text."""

    def close(self, block: Block) -> None:
        """A block is whole."""

    def end_reply(self, reply: Message, id: str) -> None:
        """The reply is stored."""

    def discard_reply(
        self, transcript: Transcript, index: int, still_open: Sequence[Block]
    ) -> None:
        """The reply that was begun at `index` will not be used."""

    def show_call(self, call: Call, earlier: Call | None) -> None:
        """A call is new, or its status is."""

    def show_progress(self, call: Call, data: Any) -> None:
        """A running tool has reported."""

    def show_text(self, text: SubAgentText) -> None:
        """A sub-agent has replied."""

    def end(self, ending: str, calls: Sequence[Call]) -> None:
        """The stream ends. `calls` are those of the last reply."""


class ChatStream:
    """One client's position in a conversation."""

    def __init__(self, writer: Writer, span: Span) -> None:
        self._writer, self._span = writer, span
        self.has_ended = False
        self._index: int | None = None  # of the next message to send
        self._prompt: Message | None = None
        self._reply: _Reply | None = None
        self._last_reply: tuple[int, str] | None = None
        self._sent: dict[str, Call | SubAgentText] = {}
        self._seen: tuple[ChatState, int] | None = None
        self._progress_number = 0

    def update(self, state: ChatState) -> str:
        """The events that bring the client up to this state."""
        if state.ending == UNAVAILABLE:
            self._end(UNAVAILABLE)
        elif self._seen != (state, state.version):
            self._seen = state, state.version
            if self._index is not None or self._begin(state):
                self._send_stored(state)
        if not self.has_ended:
            self._send_draft(state)
            if state.ending:
                self._end(state.ending)
        output, self._writer.output = self._writer.output, []
        return "".join(output)

    def _begin(self, state: ChatState) -> bool:
        start, messages = self._span.start, state.transcript.messages
        index = view.index_of(state.transcript, start) if isinstance(start, str) else start
        if index is None or index > state.stored:
            return False
        self._index = index
        earlier = (messages[each] for each in reversed(range(index)))
        self._prompt = next((each for each in earlier if each.written_by_user), None)
        self._writer.begin(state.transcript, index)
        if self._span.follows_history:
            self._watch_earlier_calls(state.transcript, index)
        return True

    def _watch_earlier_calls(self, transcript: Transcript, start: int) -> None:
        index = (
            start - 2 if start > 1 and transcript.messages[start - 1].tool_results else start - 1
        )
        if index >= 0 and transcript.messages[index].tool_calls:
            self._last_reply = index, self._reply_id(index)
            for item in view.work_of(transcript, *self._last_reply, paused=False):
                self._sent[item.id] = item.as_begun() if isinstance(item, Call) else item

    def _send_stored(self, state: ChatState) -> None:
        self._send_work(state)
        for index in range(self._index or 0, state.stored):
            message = state.transcript.messages[index]
            if message.stop_reason is StopReason.PAUSED and index + 1 == state.stored:
                return  # its continuation will be joined to it
            if message.written_by_user:
                self._discard_reply(state)
                if self._prompt and self._prompt.id == self._span.last_prompt:
                    return self._end("completed")
                self._prompt, self._last_reply, self._sent = message, None, {}
                self._writer.begin_answer(state.transcript, index)
            elif message.role == "assistant":
                self._send_reply(state, message, index)
                self._send_work(state)
            self._index = index + 1

    def _send_reply(self, state: ChatState, message: Message, index: int) -> None:
        id = self._reply_id(index)
        blocks = view.blocks_of(message, id)
        if self._reply and self._reply.draft and not self._reply.draft.discarded:
            self._reply.follow(state.transcript)
        if self._reply and not self._reply.leads_to(blocks):
            self._discard_reply(state)
        (self._reply or _Reply(self._writer, id, None)).finish(blocks)
        self._writer.end_reply(message, id)
        self._reply, self._last_reply, self._sent = None, (index, id), {}

    def _send_draft(self, state: ChatState) -> None:
        draft = state.draft if state.draft and state.draft.index == self._index else None
        if self._reply and (state.ending or self._reply.draft is not draft):
            self._discard_reply(state)
        if draft and draft.deltas and not state.ending:
            self._reply = self._reply or _Reply(self._writer, self._reply_id(draft.index), draft)
            self._reply.follow(state.transcript)

    def _discard_reply(self, state: ChatState) -> None:
        if self._reply:
            self._writer.discard_reply(state.transcript, self._index or 0, self._reply.still_open())
            self._reply = None

    def _send_work(self, state: ChatState) -> None:
        """A call's progress goes between its start and its result, however late we look."""
        if self._last_reply is None:
            return
        work = [
            replace(item, is_reviewed=True)
            if isinstance(item, Call) and item.id in state.starting_calls
            else item
            for item in view.work_of(state.transcript, *self._last_reply, state.ending == PAUSED)
        ]
        for item in work:
            if item.id not in self._sent:
                self._show(item.as_begun() if isinstance(item, Call) else item)
        for number, call_id, data in state.progress:
            call = self._sent.get(call_id)
            if number > self._progress_number and isinstance(call, Call) and not call.has_ended:
                self._progress_number = number
                self._writer.show_progress(call, data)
        # The deepest first, so that a sub-agent's calls end before the call that started it.
        for item in sorted(work, key=lambda item: -_depth(item.agent)):
            if isinstance(item, Call) and item != self._sent[item.id]:
                self._show(item)

    def _show(self, item: Call | SubAgentText) -> None:
        earlier, self._sent[item.id] = self._sent.get(item.id), item
        if isinstance(item, Call):
            self._writer.show_call(item, earlier if isinstance(earlier, Call) else None)
        else:
            self._writer.show_text(item)

    def _reply_id(self, index: int) -> str:
        return view.reply_id(self._prompt, index) if self._prompt else str(index)

    def _end(self, ending: str) -> None:
        self._writer.end(ending, [each for each in self._sent.values() if isinstance(each, Call)])
        self.has_ended = True


def _depth(agent: view.SubAgent | None) -> int:
    return 0 if agent is None else 1 + _depth(agent.parent)


class _Reply:
    """What a client has been shown of a reply that is not yet stored."""

    def __init__(self, writer: Writer, id: str, draft: Draft | None) -> None:
        self._writer, self._id, self.draft = writer, id, draft
        self._blocks: list[Block] = []
        self._pieces: dict[str, list[str]] = {}
        self._calls: dict[int, Block | None] = {}
        self._count = 0
        writer.begin_reply(id)

    def follow(self, transcript: Transcript) -> None:
        """Show the draft's new deltas."""
        for delta in self.draft.deltas[self._count :] if self.draft else ():
            self._count += 1
            if block := self._block_for(delta, transcript):
                self._add(block, well_formed(delta.text))

    def _block_for(self, delta: Delta, transcript: Transcript) -> Block | None:
        if isinstance(delta, ToolCallDelta):
            if delta.index not in self._calls:
                # A blank or repeated id is replaced when the reply is stored, so that call waits.
                since = transcript.messages[self.draft.index if self.draft else 0 :]
                taken = transcript.call_ids() - {c.id for each in since for c in each.tool_calls}
                usable = delta.call_id.strip() and delta.call_id not in {*taken, *self._pieces}
                block = Block("call", delta.call_id, tool_name=delta.tool_name)
                self._calls[delta.index] = self._open(block) if usable else None
            return self._calls[delta.index]
        kind: Literal["text", "reasoning"] = "text" if isinstance(delta, TextDelta) else "reasoning"
        if self._blocks and self._blocks[-1].kind == kind:
            return self._blocks[-1]
        return self._open(Block(kind, f"{self._id}~{len(self._blocks)}")) if delta.text else None

    def _open(self, block: Block) -> Block:
        if self._blocks and self._blocks[-1].kind != "call":
            self._writer.close(self._blocks[-1])
        self._blocks.append(block)
        self._pieces[block.id] = []
        self._writer.open(block)
        return block

    def _add(self, block: Block, text: str) -> None:
        if text:
            self._pieces[block.id].append(text)
            self._writer.add(block, text)

    def still_open(self) -> list[Block]:
        """Calls stay open until their reply is stored, since their deltas may interleave."""
        return [each for each in self._blocks if each.kind == "call" or each is self._blocks[-1]]

    def leads_to(self, blocks: list[Block]) -> bool:
        """Whether what was shown is a beginning of the stored reply."""
        pairs = zip(self._blocks, blocks, strict=False)
        return len(self._blocks) <= len(blocks) and all(self._begins(*pair) for pair in pairs)

    def _begins(self, shown: Block, whole: Block) -> bool:
        text = "".join(self._pieces[shown.id])
        if (shown.kind, shown.id, shown.tool_name) != (whole.kind, whole.id, whole.tool_name):
            return False
        if shown.kind != "call":
            return whole.text.startswith(text) if shown is self._blocks[-1] else whole.text == text
        try:
            return not text or bool(from_json(text) == whole.arguments)
        except ValueError:
            return False

    def finish(self, blocks: list[Block]) -> None:
        """Show the rest of the stored reply."""
        still_open = {block.id for block in self.still_open()}
        for block in blocks:
            if block.id not in self._pieces:
                self._pieces[block.id] = []
                self._writer.open(block)
            elif block.id not in still_open:
                continue
            shown = sum(map(len, self._pieces[block.id]))
            if not (shown and block.kind == "call"):
                self._add(block, block.text[shown:])
            self._writer.close(block)
