"""Tells one client how a conversation has changed since it last heard.

A narrator compares scenes, and holds no queue. So a slow client costs no memory and delays no run,
and it makes no difference whether the run is here, on another server, or has moved between them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

from pydantic_core import from_json

from agentloop.events import Delta, TextDelta, ToolCallDelta
from agentloop.record import well_formed
from agentloop.transcript import Message, StopReason, Transcript
from agentloop_web import view
from agentloop_web.scene import PAUSED, UNAVAILABLE, Draft, Scene
from agentloop_web.view import Block, Call, SubAgentText


@dataclass
class Span:
    """The part of a conversation that a stream tells.

    Attributes:
        start: The place of its first message, or the id of a prompt that may still be unread.
        last_prompt: It ends with the answer to this prompt. Without one, it ends with the run.
        follows_history: The client is given all that comes before `start`, whose last calls may
            still change.
    """

    start: int | str
    last_prompt: str | None = None
    follows_history: bool = False


class Writer(Protocol):
    """Puts a narrator's news in one protocol's words, as server-sent events in `output`."""

    output: list[str]

    def begin(self, transcript: Transcript, place: int) -> None:
        """The story starts with the message at `place`."""

    def begin_answer(self, transcript: Transcript, place: int) -> None:
        """The run has read the prompt at `place`."""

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

    def take_back(self, transcript: Transcript, place: int, still_open: Sequence[Block]) -> None:
        """The reply that was begun at `place` will not be used."""

    def show_call(self, call: Call, earlier: Call | None) -> None:
        """A call is new, or its status is."""

    def show_progress(self, call: Call, data: Any) -> None:
        """A running tool has reported."""

    def show_text(self, text: SubAgentText) -> None:
        """A sub-agent has replied."""

    def end(self, ending: str, calls: Sequence[Call]) -> None:
        """The story ends. `calls` are those of the last reply."""


class Narrator:
    """One stream's place in a conversation."""

    def __init__(self, writer: Writer, span: Span) -> None:
        self._writer, self._span = writer, span
        self.has_ended = False
        self._place: int | None = None  # of the next message to tell
        self._prompt: Message | None = None
        self._reply: _Reply | None = None
        self._last_reply: tuple[int, str] | None = None
        self._told: dict[str, Call | SubAgentText] = {}
        self._seen: tuple[Scene, int] | None = None
        self._progress_number = 0

    def tell(self, scene: Scene) -> str:
        """The events that bring the client up to this scene."""
        if scene.ending == UNAVAILABLE:
            self._end(UNAVAILABLE)
        elif self._seen != (scene, scene.version):
            self._seen = scene, scene.version
            if self._place is not None or self._begin(scene):
                self._tell_stored(scene)
        if not self.has_ended:
            self._tell_draft(scene)
            if scene.ending:
                self._end(scene.ending)
        output, self._writer.output = self._writer.output, []
        return "".join(output)

    def _begin(self, scene: Scene) -> bool:
        start, messages = self._span.start, scene.transcript.messages
        place = view.place_of(scene.transcript, start) if isinstance(start, str) else start
        if place is None or place > scene.stored:
            return False
        self._place = place
        earlier = (messages[each] for each in reversed(range(place)))
        self._prompt = next((each for each in earlier if each.written_by_user), None)
        self._writer.begin(scene.transcript, place)
        if self._span.follows_history:
            self._watch_earlier_calls(scene.transcript, place)
        return True

    def _watch_earlier_calls(self, transcript: Transcript, start: int) -> None:
        place = (
            start - 2 if start > 1 and transcript.messages[start - 1].tool_results else start - 1
        )
        if place >= 0 and transcript.messages[place].tool_calls:
            self._last_reply = place, self._reply_id(place)
            for item in view.work_of(transcript, *self._last_reply, paused=False):
                self._told[item.id] = item.as_begun() if isinstance(item, Call) else item

    def _tell_stored(self, scene: Scene) -> None:
        self._tell_work(scene)
        for place in range(self._place or 0, scene.stored):
            message = scene.transcript.messages[place]
            if message.stop_reason is StopReason.PAUSED and place + 1 == scene.stored:
                return  # its continuation will be joined to it
            if message.written_by_user:
                self._take_back(scene)
                if self._prompt and self._prompt.id == self._span.last_prompt:
                    return self._end("completed")
                self._prompt, self._last_reply, self._told = message, None, {}
                self._writer.begin_answer(scene.transcript, place)
            elif message.role == "assistant":
                self._tell_reply(scene, message, place)
                self._tell_work(scene)
            self._place = place + 1

    def _tell_reply(self, scene: Scene, message: Message, place: int) -> None:
        id = self._reply_id(place)
        blocks = view.blocks_of(message, id)
        if self._reply and self._reply.draft and not self._reply.draft.discarded:
            self._reply.follow(scene.transcript)
        if self._reply and not self._reply.leads_to(blocks):
            self._take_back(scene)
        (self._reply or _Reply(self._writer, id, None)).finish(blocks)
        self._writer.end_reply(message, id)
        self._reply, self._last_reply, self._told = None, (place, id), {}

    def _tell_draft(self, scene: Scene) -> None:
        draft = scene.draft if scene.draft and scene.draft.place == self._place else None
        if self._reply and (scene.ending or self._reply.draft is not draft):
            self._take_back(scene)
        if draft and draft.deltas and not scene.ending:
            self._reply = self._reply or _Reply(self._writer, self._reply_id(draft.place), draft)
            self._reply.follow(scene.transcript)

    def _take_back(self, scene: Scene) -> None:
        if self._reply:
            self._writer.take_back(scene.transcript, self._place or 0, self._reply.still_open())
            self._reply = None

    def _tell_work(self, scene: Scene) -> None:
        """A call's progress goes between its start and its result, however late we look."""
        if self._last_reply is None:
            return
        work = [
            replace(item, is_reviewed=True)
            if isinstance(item, Call) and item.id in scene.starting_calls
            else item
            for item in view.work_of(scene.transcript, *self._last_reply, scene.ending == PAUSED)
        ]
        for item in work:
            if item.id not in self._told:
                self._show(item.as_begun() if isinstance(item, Call) else item)
        for number, call_id, data in scene.progress:
            call = self._told.get(call_id)
            if number > self._progress_number and isinstance(call, Call) and not call.has_ended:
                self._progress_number = number
                self._writer.show_progress(call, data)
        # The deepest first, so that a sub-agent's calls end before the call that started it.
        for item in sorted(work, key=lambda item: -_depth(item.agent)):
            if isinstance(item, Call) and item != self._told[item.id]:
                self._show(item)

    def _show(self, item: Call | SubAgentText) -> None:
        earlier, self._told[item.id] = self._told.get(item.id), item
        if isinstance(item, Call):
            self._writer.show_call(item, earlier if isinstance(earlier, Call) else None)
        else:
            self._writer.show_text(item)

    def _reply_id(self, place: int) -> str:
        return view.reply_id(self._prompt, place) if self._prompt else str(place)

    def _end(self, ending: str) -> None:
        self._writer.end(ending, [each for each in self._told.values() if isinstance(each, Call)])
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
                since = transcript.messages[self.draft.place if self.draft else 0 :]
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
