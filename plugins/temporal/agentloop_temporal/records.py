"""What clients and the workflow say to each other, and what the journal holds beside entries.

These are stored in histories, which later releases replay: a new field needs a default. Records of
version 1 have no `version`.
"""

from typing import Literal, Self

from pydantic import AliasChoices, ConfigDict, Field, JsonValue

from agentloop.decisions import Allow, Decision, Deny, Result
from agentloop.loop import Tally
from agentloop.provider import AttemptRecord, Usage
from agentloop.record import Json, Record
from agentloop.summary import (
    ConversationStatus,
    ConversationSummary,
    Span,
    Spending,
    SummaryOptions,
    TurnRecord,
)
from agentloop.transcript import Message, TaggedEntry, TextPart, ToolResultPart
from agentloop_temporal.faults import Fault
from agentloop_temporal.steps import ConversationConfig, Version1Spending, WorkerAssignment


class StoredDecision(Record):
    """A denial with its `reason`, an external tool's `result`, or else an approval."""

    reason: str | None = None
    result: ToolResultPart | None = None
    arguments: Json | None = None


class Order(Record):
    """Asks for one run, or gives its `prompt` to the run that is under way.

    Attributes:
        entries: Of the transcript that the conversation begins with.
        unguarded: The rest of that transcript, from the first prompt that no guard has seen.
        deps_key: For this run and later ones.
    """

    version: int = 1
    entries: tuple[TaggedEntry, ...] = ()
    unguarded: tuple[TaggedEntry, ...] = ()
    prompt: Message | None = None
    decisions: dict[str, bool | StoredDecision] = Field(default_factory=dict)
    deps_key: str | None = None

    def loop_decisions(self) -> dict[str, Decision]:
        """The decisions, as the loop takes them."""
        return {call_id: _decision(stored) for call_id, stored in self.decisions.items()}


def _decision(stored: bool | StoredDecision) -> Decision:
    if isinstance(stored, bool):
        return stored
    if result := stored.result:
        return Result([TextPart(text=result.content), *result.media], result.is_error)
    return Allow(arguments=stored.arguments) if stored.reason is None else Deny(stored.reason)


class Receipt(Record):
    """What became of an order. One that is "unknown" came as the workflow continued as new."""

    state: Literal["settled", "pending", "unknown"] = "settled"
    error: Fault | None = None


class Report(Record):
    """Entries that a worker's session has recorded: hooks' notes, and all that sub-agents do."""

    session: str
    entries: tuple[TaggedEntry, ...]


class ToolOutput(Record):
    """The result of the tool that ended a run, and its value."""

    text: str
    value: JsonValue


class Outcome(Record):
    """How a run ended. It has no summary if no worker could begin it.

    Attributes:
        unguarded: Entries that the run could not take in. The next one will.
    """

    summary: ConversationSummary | None
    error: Fault | None = None
    no_output: Fault | None = None
    waiting: dict[str, str] = Field(default_factory=dict)
    tool_output: ToolOutput | None = None
    unguarded: tuple[TaggedEntry, ...] = ()


class RunCounts(Record):
    """What a run has counted between two turns, when no call of a model or a tool is under way."""

    began: float
    tool_names: frozenset[str]
    iterations: int
    corrections: int
    retries: int
    model_seconds: float
    tool_seconds: float
    retry_wait_seconds: float
    tool_calls: dict[str, int]
    tool_errors: dict[str, int]
    tool_durations: dict[str, float]
    repeats: dict[str, int]
    failures: list[AttemptRecord]
    timeline: list[TurnRecord]
    spans: list[Span]
    warned: dict[str, int]
    first_charge: int = 0
    handoffs: list[str] = Field(default_factory=list)
    compactions: int = 0
    steering_messages: int = 0

    @classmethod
    def of(cls, tally: Tally) -> Self:
        """Read a tally."""
        return cls(**{name: getattr(tally, name) for name in RunCounts.model_fields})

    def tally(self, options: SummaryOptions) -> Tally:
        """A tally that goes on from here."""
        counts = {name: getattr(self, name) for name in RunCounts.model_fields}
        return Tally(options=options, **counts)


class Suspension(Record):
    """What a run needs beside its transcript, to go on after continue-as-new."""

    counts: RunCounts


class Version1Counts(RunCounts):
    """Version 1 stored all of its tally, which also had the run's own usage."""

    model_config = ConfigDict(extra="ignore")

    usage: Usage
    estimated_cost_usd: float | None


class Version1Suspension(Record):
    """The `Suspension` of a run whose transcript has no charges."""

    tally: Version1Counts
    spent: Version1Spending


class Status(Record):
    """Where a conversation stands. The counts are those of its latest run.

    Attributes:
        state: "running", or how that run ended.
        waiting: The tool's name for the id of each call that waits for approval or a result.
        closed: Whether it refuses further messages.
    """

    state: Literal["running"] | ConversationStatus
    iterations: int = 0
    tool_calls: dict[str, int] = Field(default_factory=dict)
    spent: Spending = Field(default_factory=Spending)
    waiting: dict[str, str] = Field(default_factory=dict)
    closed: bool = False


class Position(Record):
    """A conversation's status, and how long its journal is."""

    status: Status
    lines: int
    room: int
    deps_key: str | None = None


class Handover(Record):
    """Tells a workflow execution where the one before it left off."""

    version: int = 1
    run_id: str
    assignment: WorkerAssignment = Field(validation_alias=AliasChoices("assignment", "seat"))
    active_agent: str | None = None
    position: Position
    cancelled: bool
    receipts: dict[str, Fault | None]


class Start(Record):
    """The workflow's input. Its first execution also gets an `Order`."""

    config: ConversationConfig = Field(validation_alias=AliasChoices("config", "brief"))
    handover: Handover | None = None
