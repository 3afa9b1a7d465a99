"""A conversation's whole state, in a form that every provider and every process can continue."""

import json
import zlib
from collections.abc import Iterable, Iterator
from copy import copy
from itertools import chain, takewhile
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, JsonValue, ValidationError, model_validator

from agentloop._usage import Usage
from agentloop.errors import TranscriptError, describe
from agentloop.record import Record
from agentloop.transcript import _entries as entries
from agentloop.transcript._entries import CallState, Charge, Entry, Identity, Offer
from agentloop.transcript._invariants import check_messages
from agentloop.transcript._messages import Message, Prompt, StopReason, from_version_1, joined
from agentloop.transcript._parts import ToolCallPart, ToolResultPart

FORMAT_VERSION = 2
RESERVED_IDS_NOTE = "reserved_call_ids"
OUTCOME_UNKNOWN = (
    "This call started but was interrupted, so its outcome is unknown. "
    "It may have taken effect: check before you repeat it."
)
DENIED = "The call was denied:"
NEVER_RAN = "This call was not run, because the user wrote a new message first."
IN_USE = (
    "A run is using this transcript, and nothing else may change it until that run has ended. "
    "To add a message meanwhile, use the stream's send(). To run twice, use fork()."
)

holders: dict[int, object] = {}
"""By a transcript's `id()`, the journal of the run that is using it."""


class Transcript(Record):
    """All of a conversation's state. `model_dump_json` saves it; `model_validate_json` loads it.

    Attributes:
        identity: Which conversation this is. Its first run sets this.
        handoffs: Each agent that the conversation was handed to, after how many messages.
        accepted: How many of the messages a run has taken in. Guards see the others first.
        inbox: Messages that wait for the next step of a run.
        offer: What the last reply was asked with.
        started_calls: The ids of pending calls that have begun to run.
        call_states: The pauses, approvals and edits of pending calls, by id.
        sub_agents: The transcripts of the runs that each call started, by the call's id.
        charges: What each attempt at a model call used, sub-agents' included.
        budget_start: How many of those a spend limit that is per run leaves out.
        notes: What hooks keep.
    """

    model_config = ConfigDict(frozen=False)

    version: Literal[2] = 2
    identity: Identity | None = None
    handoffs: list[tuple[int, str]] = Field(default_factory=list)
    messages: list[Message] = Field(default_factory=list)
    accepted: int = 0
    inbox: list[Message] = Field(default_factory=list)
    offer: Offer | None = None
    started_calls: list[str] = Field(default_factory=list)
    call_states: dict[str, CallState] = Field(default_factory=dict)
    sub_agents: "dict[str, list[Transcript]]" = Field(default_factory=dict)
    charges: list[Charge] = Field(default_factory=list)
    budget_start: int = 0
    notes: dict[str, JsonValue] = Field(default_factory=dict)

    @model_validator(mode="wrap")
    @classmethod
    def _from_version_1(cls, saved: Any, validate: Any) -> Any:
        if not (isinstance(saved, dict) and saved.get("version") == 1):
            return validate(saved)
        transcript = validate(saved | {"version": 2})
        for place, message in enumerate(transcript.messages):
            transcript.messages[place] = transcript._stamped(from_version_1(message), place)
            if message.role == "assistant":
                transcript.accepted = place + 1
        for pause in transcript.version_1_pauses():
            transcript.apply(pause)
        return transcript

    @classmethod
    def model_validate_json(cls, json_data: str | bytes | bytearray, **options: Any) -> Self:
        """Load a saved transcript, or raise `TranscriptError` with the reason why not."""
        try:
            saved = json.loads(json_data.encode() if isinstance(json_data, str) else json_data)
        except (ValueError, RecursionError) as error:
            raise TranscriptError(f"The transcript is not valid JSON: {error}") from None
        if isinstance(saved, dict):  # it may have been saved without its defaults
            is_old = saved.keys() <= {"messages", "started_calls"}
            version = saved.setdefault("version", 1 if is_old else FORMAT_VERSION)
            if isinstance(version, int) and version > FORMAT_VERSION:
                raise TranscriptError(
                    f"The transcript has format version {version}, and this agentloop reads up "
                    f"to version {FORMAT_VERSION}. Upgrade agentloop."
                )
        try:
            transcript = cls.model_validate(saved, **options)
        except ValidationError as error:
            raise TranscriptError(f"The transcript is damaged: {describe(error)}") from None
        transcript.check_invariants()
        return transcript

    @property
    def conversation_id(self) -> str | None:
        """The id that the conversation's runs have, unless one is given another."""
        return self.identity.conversation_id if self.identity else None

    @property
    def agent(self) -> str | None:
        """The name of the agent that has the conversation, if it was ever handed over."""
        return self.handoffs[-1][1] if self.handoffs else None

    @property
    def usage(self) -> Usage:
        """What the whole conversation has used: every attempt of every run, and sub-agents."""
        return Usage.total([charge.usage for charge in self.charges])

    def add_user_message(self, prompt: Prompt) -> None:
        """Append the user's next message. Calls still pending are answered as not run."""
        message = Message.from_prompt(prompt)
        for entry in self.closing_entries():
            self.apply(entry)
        accepted = min(self.accepted, len(self.messages))
        self.apply(message)
        self.accepted = accepted

    def has_message(self, message_id: str | None) -> bool:
        """Whether a message with this id is in the conversation, or in its inbox."""
        known = chain(self.inbox, reversed(self.messages))
        return message_id is not None and any(each.id == message_id for each in known)

    def take_in(self) -> list[int]:
        """For a run: tidy what its caller changed, and give the places of the unguarded prompts.

        Each message gets an id, and an edited one loses the origin that holds its old content.
        """
        places = []
        for place, message in enumerate(self.messages):
            if (place >= self.accepted or message.id is None) and message.written_by_user:
                places.append(place)
                self.accepted = min(self.accepted, place)
            self.messages[place] = self._stamped(message.without_stale_origin(), place)
        return places

    def pending_tool_calls(self) -> list[ToolCallPart]:
        """The calls of the last assistant turn that have no result yet."""
        if not self.messages:
            return []
        last = self.messages[-1]
        if last.role == "assistant" or len(self.messages) == 1:
            return last.tool_calls
        answered = {result.call_id for result in last.tool_results}
        return [call for call in self.messages[-2].tool_calls if call.id not in answered]

    def waiting_calls(self) -> list[ToolCallPart]:
        """The calls that wait for a decision, sub-agents' too, as their tools would get them."""
        return [
            call if state.arguments is None else call.with_arguments(state.arguments)
            for call, state in self.open_calls()
            if state.waits_for
        ]

    def open_calls(self) -> Iterator[tuple[ToolCallPart, CallState]]:
        """Each pending call with its state, followed by those of its sub-agents."""
        for call in self.pending_tool_calls():
            yield call, self.call_states.get(call.id) or CallState(call_id=call.id)
            for sub_agent in self.sub_agents.get(call.id, ()):
                yield from sub_agent.open_calls()

    def call_ids(self) -> set[str]:
        """The id of every call that was ever made here, or by a sub-agent, or is reserved."""
        reserved: Any = self.notes.get(RESERVED_IDS_NOTE, [])
        ids = {call.id for message in self.messages for call in message.tool_calls}.union(reserved)
        return ids.union(*(each.call_ids() for runs in self.sub_agents.values() for each in runs))

    def reserve_call_ids(self, ids: Iterable[str]) -> None:
        """Let no later call have one of these ids, such as those of the calls that a fork drops."""
        if unused := set(ids) - self.call_ids():
            reserved: Any = self.notes.get(RESERVED_IDS_NOTE, [])
            self.apply(entries.Note(key=RESERVED_IDS_NOTE, value=[*reserved, *sorted(unused)]))

    def tools_run(self) -> list[str]:
        """The tool's name for each call since the last prompt that has a result, or has started."""
        names = [c.tool_name for c in self.pending_tool_calls() if c.id in self.started_calls]
        for message in takewhile(lambda each: not each.written_by_user, reversed(self.messages)):
            names[:0] = [result.tool_name for result in message.tool_results]
        return names

    def closing_results(self) -> list[ToolResultPart]:
        """Results that give up the pending calls, and say truly whether each had started."""
        started = self.started_calls
        return [
            ToolResultPart.failure(call, OUTCOME_UNKNOWN if call.id in started else NEVER_RAN)
            for call in self.pending_tool_calls()
        ]

    def closing_entries(self) -> list[Entry]:
        """What must precede a new prompt: those results, and then the messages in the inbox."""
        return [*self.closing_results(), *self.inbox]

    def version_1_pauses(self) -> list[CallState]:
        """Version 1 did not record which calls wait. So any that may have been waiting does."""
        unstarted = [c.id for c in self.pending_tool_calls() if c.id not in self.started_calls]
        return [CallState(call_id=call_id, waits_for="approval") for call_id in unstarted]

    def fork(self, message_id: str | None = None) -> "Transcript":
        """A new conversation with the messages up to and including this one, or with all.

        It has no id and has spent nothing. The results of a reply's calls come with that reply, so
        that no call runs again.
        """
        ids = [message.id for message in self.messages]
        if message_id is not None and message_id not in ids:
            raise TranscriptError(f"The transcript has no message with the id {message_id!r}.")
        end = len(ids) if message_id is None else ids.index(message_id) + 1
        end += end < len(ids) and bool(self.messages[end - 1].tool_calls)
        fork = self.working_copy()
        fork.identity, fork.charges, fork.budget_start = None, [], 0
        if end < len(ids):
            del fork.messages[end:]
            kept = {call.id for message in fork.messages for call in message.tool_calls}
            fork.sub_agents = {key: runs for key, runs in fork.sub_agents.items() if key in kept}
            fork.accepted, fork.inbox, fork.offer = min(fork.accepted, end), [], None
            fork.started_calls, fork.call_states = [], {}
            fork.handoffs = [(count, name) for count, name in fork.handoffs if count <= end]
        return fork

    def working_copy(self) -> Self:
        """A copy that can be changed without changing this one. They share their messages."""
        fields = {
            name: copy(value) if isinstance(value, list | dict) else value for name, value in self
        }
        fields["sub_agents"] = {
            call_id: [run.working_copy() for run in runs]
            for call_id, runs in self.sub_agents.items()
        }
        return self.model_copy(update=fields)

    def check_invariants(self) -> None:
        """Raise `TranscriptError`, naming the message, if no provider could continue from here."""
        check_messages(self.messages)

    def apply(self, entry: Entry, *, holder: object = None) -> None:
        """Make one change. While a run is using the transcript, only that `holder` may."""
        if holders.get(id(self)) is not holder:
            raise TranscriptError(IN_USE)
        match entry:
            case Message():
                self._add_message(entry)
            case ToolResultPart():
                self._add_result(entry)
            case entries.ToolStart():
                others = [call_id for call_id in self.started_calls if call_id != entry.call_id]
                started = others if entry.withdrawn else sorted([*others, entry.call_id])
                self.started_calls[:] = started
            case Charge():
                self.charges.append(entry)
            case CallState():
                self.call_states[entry.call_id] = entry
            case entries.SubAgentEntry():
                self._apply_beneath(entry)
            case _:
                self._apply_setting(entry)

    def _apply_setting(self, entry: Entry) -> None:
        match entry:
            case Identity():
                self.identity = entry
            case Offer():
                self.offer = entry
            case entries.Handoff():
                self.handoffs.append((entry.after_messages, entry.agent))
            case entries.BudgetStart():
                self.budget_start = len(self.charges)
            case entries.Note() if entry.value is None:
                self.notes.pop(entry.key, None)
            case entries.Note():
                self.notes[entry.key] = entry.value
            case entries.Queued():
                self.inbox.append(entry.message)
            case entries.Retraction():
                self.messages.pop()
                self.accepted = len(self.messages)

    def _apply_beneath(self, entry: entries.SubAgentEntry) -> None:
        runs = self.sub_agents.setdefault(entry.call_id, [])
        runs += [Transcript() for _ in range(len(runs), entry.number + 1)]
        runs[entry.number].apply(entry.entry)

    def _add_message(self, message: Message) -> None:
        """A paused turn and its continuation become one message."""
        messages = self.messages
        if messages and messages[-1].stop_reason is StopReason.PAUSED and message.role != "user":
            messages[-1] = joined(messages[-1], message)
        else:
            messages.append(self._stamped(message, len(messages)))
        if self.inbox:
            self.inbox[:] = [queued for queued in self.inbox if queued.id != message.id]
        self.started_calls.clear()
        self.call_states.clear()
        self.accepted = len(messages)

    def _stamped(self, message: Message, place: int) -> Message:
        """The message with an id. That comes from the history, so each replay gives the same."""
        if message.id is not None:
            return message
        marks = "".join([call.id for call in message.tool_calls]) + message.text
        return message.model_copy(update={"id": self._id_at(place, marks)})

    def _id_at(self, place: int, marks: str) -> str:
        earlier = self.messages[place - 1].id if place else ""
        return f"m{place}-{zlib.crc32(f'{earlier}{marks}'.encode(errors='replace')):08x}"

    def _add_result(self, result: ToolResultPart) -> None:
        """Results keep the order of their calls, whichever arrives first."""
        messages, call_id = self.messages, result.call_id
        if not any(call.id == call_id for call in self.pending_tool_calls()):
            raise TranscriptError(f"No call with the id {call_id!r} waits for a result.")
        if messages[-1].role == "assistant":
            if self.accepted == len(messages):
                self.accepted += 1
            results_id = self._id_at(len(messages), "")
            messages.append(Message(role="user", content=(result,), id=results_id))
        else:
            order = {call.id: number for number, call in enumerate(messages[-2].tool_calls)}
            content = messages[-1].content
            place = sum(order[r.call_id] < order[call_id] for r in messages[-1].tool_results)
            changes = {"content": (*content[:place], result, *content[place:])}
            messages[-1] = messages[-1].model_copy(update=changes)
        self.call_states.pop(call_id, None)
        if call_id in self.started_calls:
            self.started_calls.remove(call_id)


def final_text(transcript: Transcript) -> str:
    """The text of the last assistant message, or "" if there is none."""
    return next((m.text for m in reversed(transcript.messages) if m.role == "assistant"), "")
