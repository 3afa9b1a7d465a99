"""What clients, the workflow and workers say to each other.

These are stored in histories, which later releases replay: a new field needs a default.
"""

from typing import Literal, Self

from pydantic import Field

from agentloop.decisions import Deny
from agentloop.loop import Ledger, SpendLimit, Tally
from agentloop.provider import AttemptRecord, ModelResponse, OutputSchema, ToolChoice
from agentloop.record import Record, Text
from agentloop.summary import (
    ConversationContext,
    ConversationStatus,
    ConversationSummary,
    Spending,
    SummaryOptions,
)
from agentloop.transcript import Entry, Message, ToolResultPart
from agentloop_temporal.faults import Fault


class Totals(Record):
    """What a `Ledger` has counted."""

    tokens: int = 0
    usd: float | None = None
    unpriced: str | None = None
    uncounted: str | None = None

    @classmethod
    def of(cls, ledger: Ledger) -> Self:
        """Read a ledger."""
        return cls(**{name: getattr(ledger, name) for name in cls.model_fields})

    def raise_up(self, ledger: Ledger) -> None:
        """Update another copy of the ledger. Totals only grow, so the greater is the newer."""
        for name, value in self:
            known = getattr(ledger, name)
            if value is not None and (known is None or value > known):
                setattr(ledger, name, value)


class Brief(Record):
    """What stays the same through a conversation. `output_is_type` if a worker must know it."""

    agent: str
    correlation_id: str | None = None
    parent_id: str | None = None
    output: OutputSchema | None = None
    output_is_type: bool = False


class Order(Record):
    """Asks for one run."""

    entries: tuple[Entry, ...] = ()
    prompt: Message | None = None
    decisions: dict[str, bool | Deny] = Field(default_factory=dict)


class Outcome(Record):
    """How a run ended. It has no summary if no worker could begin it."""

    summary: ConversationSummary | None
    error: Fault | None = None
    no_output: Fault | None = None
    waiting: dict[str, str] = Field(default_factory=dict)


class Suspension(Record):
    """What a run needs beside its transcript, to go on after continue-as-new."""

    tally: Tally
    spent: Totals


class Status(Record):
    """Where a conversation stands. The counts are those of its latest run.

    Attributes:
        state: "running", or how that run ended.
        waiting: The tool's name for the id of each call that waits for approval.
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


class ToolFacts(Record):
    """All that the loop asks of a tool, apart from its check."""

    idempotent: bool
    needs_approval: bool
    parallel_safe: bool
    timeout_seconds: float | None


class Seat(Record):
    """A run's place on one worker, and the agent as that worker has it, without its secrets."""

    queue: str
    session: str
    lost_after_seconds: float
    context: ConversationContext
    tools: dict[str, ToolFacts]
    hooks: tuple[str, ...]
    max_tokens: int | None
    tool_choice: ToolChoice | None
    summary_options: SummaryOptions
    spend_limit: SpendLimit | None


class Handover(Record):
    """Tells a workflow execution where the one before it left off."""

    run_id: str
    seat: Seat
    position: Position
    cancelled: bool
    receipts: dict[str, Fault | None]


class Start(Record):
    """The workflow's input. Its first execution also gets an `Order`."""

    brief: Brief
    handover: Handover | None = None


class Delta(Record):
    """A log has `end` lines. `tail` holds the newest of them, unless they are long."""

    end: int
    tail: tuple[str, ...] = ()


class Join(Record):
    """Asks any worker to take a run.

    Attributes:
        source: The workflow execution to ask for lines that no `Delta` held.
        context: Set if the run began on another worker.
        heard: How many events the hooks of other workers have had.
    """

    brief: Brief
    source: str
    journal: Delta
    context: ConversationContext | None
    heard: int


class Task(Record):
    """The arguments of a step. Each kind of step reads those that it needs.

    Attributes:
        room: The most bytes that a tool's result may take.
        attempts: Those of this model call that lost workers made.
        notes: The key under which a model call posts a `Note` for each retry.
        lines: How many lines of the journal a new execution needs.
    """

    call_id: str = ""
    room: int = 0
    max_tokens: int | None = None
    tool_choice: ToolChoice | None = None
    attempts: tuple[AttemptRecord, ...] = ()
    notes: str = ""
    lines: int = 0
    error: Fault | None = None


class Step(Record):
    """A task, with what has changed since the last one. A tool may have less time than its run."""

    session: str
    source: str
    journal: Delta
    events: Delta
    spent: Totals
    run_seconds: float | None
    seconds: float | None
    task: Task


class Note(Record):
    """An attempt that failed and will be retried, or else the start of the next attempt."""

    failed: tuple[AttemptRecord, Fault] | None = None


class Findings(Record):
    """What the user's validators made of the end of the transcript: they never run in a workflow.

    Attributes:
        calls: What is wrong with each call's arguments, by `fingerprint`.
        answer: How the answer fails to fit the output type.
    """

    calls: dict[str, Text] = Field(default_factory=dict)
    answer: Text | None = None


class Reply(Record):
    """What a step gives back."""

    spent: Totals = Field(default_factory=Totals)
    error: Fault | None = None
    seat: Seat | None = None
    findings: Findings | None = None
    response: ModelResponse | None = None
    estimate: float | None = None
    result: tuple[ToolResultPart, float] | None = None
    verdict: Deny | Literal["ask"] | None = None
    recovered: bool = False
    journal: tuple[str, ...] = ()
