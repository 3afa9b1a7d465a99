"""What a run shares with its tools, and with the runs that those start.

A sub-agent that was begun with a prompt is recorded under its call, so that its parent's transcript
holds the whole tree. Any other keeps its own transcript, and passes up only what it spends.
"""

import math
import time
import zlib
from collections.abc import Callable, Mapping
from threading import Lock
from typing import Any, cast
from weakref import WeakValueDictionary

from agentloop import events
from agentloop._local.outbox import Outbox
from agentloop._local.watchers import Watchers
from agentloop.client import Call, Conversation
from agentloop.decisions import Decision
from agentloop.errors import ToolError
from agentloop.hooks import AfterTool
from agentloop.hooks._dispatch import Bound, Hooks
from agentloop.loop import Ledger
from agentloop.scope import Scope
from agentloop.store._journal import Journal
from agentloop.store._writer import StoreWriter
from agentloop.summary import ConversationContext
from agentloop.transcript import (
    Charge,
    Entry,
    Message,
    Note,
    SubAgentEntry,
    ToolCallPart,
    ToolResultPart,
    Transcript,
)
from agentloop.waiting import BlockingWaiter, Waiter, drive, running_loop

TASK_NOTE = "task"
WIND_DOWN_SECONDS = 1.0
OTHER_TASK = (
    "This call's sub-agent was stopped midway, and what it did may have taken effect. It cannot go "
    "on, because the tool now gives it another prompt. The tool must give the same one each time."
)


class Family:
    """One run, as its tools and sub-agents see it.

    Attributes:
        writer: For its own store, if it has one.
        decisions: All that the run was given, also those on its sub-agents' calls.
        above: Its link to the run that it works for.
        abandoned: The sub-agents that were told to stop.
        hook_runs: The runs that its hooks have started, by the prefix of their clients' notes.
    """

    outbox: Outbox | None = None
    ended = False

    def __init__(
        self,
        context: ConversationContext,
        call: Call,
        journal: Journal,
        writer: StoreWriter | None,
        ledger: Ledger,
        watchers: Watchers,
        decisions: Mapping[str, Decision],
        above: "ParentLink | None",
    ) -> None:
        self.context, self.call, self.journal, self.writer = context, call, journal, writer
        self.ledger, self.watchers, self.decisions, self.above = ledger, watchers, decisions, above
        self.abandoned: list[ParentLink] = []
        self.hook_runs: WeakValueDictionary[str, ParentLink] = WeakValueDictionary()
        self._call_ids: set[str] | None = None
        self.lock = Lock()

    @property
    def deadline(self) -> float:
        return self.call.deadline

    @property
    def conversation(self) -> Conversation:
        return cast(Conversation, self.call.conversation)

    @property
    def writers(self) -> list[StoreWriter]:
        """Those that store this run's entries, the outermost first."""
        return writers_of(self.writer, self.above)

    @property
    def reader(self) -> Outbox | None:
        """Where this run's events end up, if anyone reads them."""
        return self.outbox or (self.above.reader if self.above else None)

    def claim_call_id(self, call_id: str) -> bool:
        """Decisions name a call by its id alone, so ids are unique across a transcript's tree."""
        if self.above and self.above.number is not None:
            return self.above.family.claim_call_id(call_id)
        with self.lock:
            if self._call_ids is None:
                self._call_ids = self.journal.transcript.call_ids()
            is_new = call_id not in self._call_ids
            self._call_ids.add(call_id)
        return is_new

    def report(self, event: events.ToolProgress | events.SubAgentEvent) -> None:
        """Pass an event from within a tool on to the readers. Any thread may call this."""
        if self.outbox:
            self.outbox.report(event)
        if self.above:
            self.above.forward(event)

    async def wind_down(self) -> None:
        """Give stopped sub-agents a moment to record what they have done and spent."""
        deadline = time.monotonic() + WIND_DOWN_SECONDS
        await self.call.waiter.until(lambda: all(link.ended for link in self.abandoned), deadline)


def writers_of(own: StoreWriter | None, above: "ParentLink | None") -> list[StoreWriter]:
    inherited = above.family.writers if above and not above.family.ended else []
    return [*inherited, own] if own else inherited


def task_checksum(agent_name: str | None, prompt: Message) -> int:
    """Tells whether a sub-agent is given the task that an earlier one had."""
    return zlib.crc32(f"{agent_name}{prompt.model_dump_json(include={'content'})}".encode())


class LocalScope(Scope):
    """The `Scope` of a tool call or a hook in this process.

    Attributes:
        children: The runs that were started within it.
        is_open: The call has not returned, and has not been given up.
        screen: Set while there are guards, which progress must pass on its way to `show`.
    """

    screen: Callable[[Any], None] | None = None

    def __init__(
        self,
        family: Family,
        hooks: Hooks,
        call: ToolCallPart | None,
        deadline: float,
        *,
        delegates: bool = False,
        asking: Bound | None = None,
    ) -> None:
        self.family, self.hooks, self.delegates = family, hooks, delegates
        self.context, self.call, self.deadline = family.context, call, deadline
        self._asking = asking
        self.children: list[ParentLink] = []
        self.is_open, self._abandoned = True, False

    @property
    def cancelled(self) -> bool:
        above = self.family.above
        return self._abandoned or (above is not None and above.scope.cancelled)

    @property
    def is_guarded(self) -> bool:
        """Whether this is a tool call that `after_tool` guards cover."""
        return self.call is not None and AfterTool.hook in self.hooks.bound

    @property
    def inherited_hooks(self) -> Hooks:
        return self.hooks if self.call else self.hooks.for_runs_of(self._asking)

    def abandon(self) -> None:
        self.is_open, self._abandoned = False, True
        self.family.abandoned += self.children
        for child in self.children:
            child.wake()

    def emit(self, data: Any) -> None:
        if self.is_open and (self.family.reader or "on_tool_progress" in self.hooks.bound):
            (self.screen or self.show)(data)

    def show(self, data: Any) -> None:
        if not (self.call and self.is_open):
            return
        family, event = self.family, events.ToolProgress(self.call, data)
        if unfinished := self.hooks.watch(event):
            family.watchers.start(unfinished)
        if (reader := family.reader) and not reader.has_room() and running_loop() is None:
            drive(reader.wait_for_room(BlockingWaiter(), lambda: not self.is_open))
        family.report(event)


class ParentLink:
    """A sub-agent's tie to the call or hook that started it.

    Attributes:
        number: Its place among the runs that are recorded under the call, if it is one of them.
        screened: Its answer, as the parent's `after_tool` guards have left it.
        withheld: Those guards have left nothing of its typed answer.
        transcript: The sub-agent's own.
    """

    number: int | None = None
    screened: ToolResultPart | None = None
    withheld = ended = False
    transcript: Transcript
    wake: Callable[[], None]

    def __init__(self, scope: LocalScope, waiter: Waiter) -> None:
        self.scope, self.family, self.wake = scope, scope.family, waiter.wake
        # A task that outlives the parent run still belongs to it, but its limits have lapsed.
        self.ledger = None if self.family.ended else self.family.ledger
        self.deadline = math.inf if self.family.ended else self.family.deadline

    @property
    def reader(self) -> Outbox | None:
        return self.family.reader if self.scope.call and self.scope.is_open else None

    def nest(self, agent_name: str | None, prompt: Message) -> Transcript:
        """The transcript to go on from: what an earlier try at this task left, or a new one."""
        scope, journal = self.scope, self.family.journal
        task = task_checksum(agent_name, prompt)
        with self.family.lock:
            earlier = journal.transcript.sub_agents.get(scope.call_id, [])
            taken = {child.number for child in scope.children}
            matching = [n for n, run in enumerate(earlier) if run.notes.get(TASK_NOTE) == task]
            number = next((n for n in matching if n not in taken), len(earlier))
            left_over = [run for n, run in enumerate(earlier) if n not in taken]
            if number == len(earlier) and any(run.call_ids() for run in left_over):
                raise ToolError(OTHER_TASK)
            self.number = number
            transcript = earlier[self.number].working_copy() if self.number < len(earlier) else None
            if transcript is None:
                self.follow(Note(key=TASK_NOTE, value=task))
            return self.join(transcript or Transcript(notes={TASK_NOTE: task}))

    def join(self, transcript: Transcript) -> Transcript:
        """Count as one of the scope's runs."""
        self.transcript = transcript
        self.scope.children.append(self)
        return transcript

    def decisions(self) -> dict[str, Decision]:
        """Those of the parent's decisions that are about this run's calls."""
        given = self.family.decisions if self.number is not None else {}
        calls = self.transcript.open_calls() if given else ()
        return {call.id: given[call.id] for call, _ in calls if call.id in given}

    def follow(self, entry: Entry) -> None:
        """Record in the parent what it must know of one of the sub-agent's entries."""
        record = self.family.journal.record
        if self.number is not None:
            record(SubAgentEntry(call_id=self.scope.call_id, number=self.number, entry=entry))
        if isinstance(entry, Charge):
            record(entry.model_copy(update={"sub_agent": True}))

    def forward(self, event: events.Event) -> None:
        if self.scope.call and self.reader:
            self.family.report(events.SubAgentEvent(self.scope.call, event))

    def end(self) -> None:
        self.ended = True
        self.family.call.waiter.wake()
