"""What the workflow and workers say to each other about the steps of a run.

These are stored in histories, which later releases replay: a new field needs a default. Records of
version 1 have no `version`, and are given today's form as they are read.
"""

import zlib
from typing import Any, Literal

from pydantic import AliasChoices, Field, JsonValue, model_validator
from pydantic_core import to_json

from agentloop.decisions import Deny
from agentloop.loop import LoopOptions, SpendLimit
from agentloop.provider import AttemptRecord, ModelResponse, OutputSchema, ToolChoice, Usage
from agentloop.record import Json, Record, Text
from agentloop.summary import ConversationContext, SummaryOptions
from agentloop.transcript import Offer, ToolResultPart
from agentloop_temporal.faults import Fault

VERSION = 2


class ConversationConfig(Record):
    """What a worker must know to take a run.

    Attributes:
        output: What the model is asked for.
        output_is_type: Whether the worker needs that type itself.
        output_schema: The JSON Schema that the user gave, which `output` may have wrapped.
    """

    agent: str
    correlation_id: str | None = None
    parent_id: str | None = None
    output: OutputSchema | None = None
    output_is_type: bool = False
    output_schema: Json | None = None
    deps_key: str | None = None


class ToolFacts(Record):
    """The loop's `ToolTraits`, as data."""

    resumable: bool = Field(validation_alias=AliasChoices("resumable", "idempotent"))
    needs_approval: bool
    parallel_safe: bool
    timeout_seconds: float | None
    external: bool = False
    ends_run: bool = False
    delegates: bool = False
    handoff: str | None = None

    @property
    def read_only(self) -> bool:
        """A reply reaches the workflow whole, so no call starts while it is still arriving."""
        return False


class PlanFacts(Record):
    """An agent's plan as a worker has it, without its prompt, schemas or secrets."""

    hooks: tuple[str, ...]
    tools: dict[str, ToolFacts] = Field(default_factory=dict)
    max_tokens: int | None = None
    tool_choice: ToolChoice | None = None
    options: LoopOptions = Field(default_factory=LoopOptions)
    switched_off: tuple[str, ...] | None = None

    @property
    def checksum(self) -> int:
        """Tells a worker whether the workflow has its latest plan."""
        return zlib.crc32(to_json(self))


class WorkerAssignment(Record):
    """A run's place on one worker, with the agent's limits and its plan there."""

    version: int = 1
    queue: str
    session: str
    lost_after_seconds: float
    context: ConversationContext
    summary_options: SummaryOptions
    spend_limit: SpendLimit | None
    plan: PlanFacts

    @model_validator(mode="before")
    @classmethod
    def _from_version_1(cls, saved: Any) -> Any:
        if not isinstance(saved, dict) or "version" in saved:
            return saved
        plan = {name: saved[name] for name in PlanFacts.model_fields if name in saved}
        return {name: saved[name] for name in saved if name not in plan} | {"plan": plan}


class Delta(Record):
    """A log has `end` lines. `tail` holds the newest of them, unless they are long."""

    end: int
    tail: tuple[str, ...] = ()


class Join(Record):
    """Asks any worker to take a run.

    Attributes:
        source: The workflow execution to ask for lines that no `Delta` held.
        context: Set, with `spend_limit`, if the run began on another worker.
        heard: How many events the hooks of other workers have had.
        active_agent: The one whose plan the loop has asked for last.
        decisions: Ends with the line of the input log that holds them.
    """

    version: int = 1
    config: ConversationConfig = Field(validation_alias=AliasChoices("config", "brief"))
    source: str
    journal: Delta
    context: ConversationContext | None
    heard: int
    spend_limit: SpendLimit | None = None
    active_agent: str | None = None
    decisions: Delta | None = None


class Task(Record):
    """The arguments of a step. Each kind of step reads those that it needs.

    Attributes:
        agent: The one to make a plan for.
        input: Ends with the line of the input log that holds a question or a call.
        room: The most bytes that a tool's result may take.
        attempts_key: Under which a model call posts an `AttemptNote` for each retry.
        lines: How many lines of the journal a new execution needs. None is all that there are.
    """

    agent: str | None = None
    input: Delta | None = None
    call_id: str = ""
    room: int = 0
    attempts_key: str = ""
    lines: int | None = None


class Step(Record):
    """A task, with what has changed since the last one. A tool may have less time than its run."""

    session: str = ""
    source: str
    journal: Delta
    events: Delta
    plan_checksum: int = 0
    run_seconds: float | None = None
    seconds: float | None = None
    task: Task


class AttemptUsage(Record):
    """What an attempt at a model call used, and what the worker's hooks say that this costs."""

    provider: str
    model: str
    usage: Usage
    estimate: float | None


class AttemptNote(Record):
    """An attempt that failed and will be retried, or else the start of the next attempt."""

    failed: tuple[AttemptRecord, Fault] | None = None
    used: AttemptUsage | None = None


class Conversion(Record):
    """A valid call's arguments: as the tool gets them, and with its defaults.

    Each is None if it is no different from the one before, beginning with what the model wrote.
    """

    given: Json | None = None
    complete: Json | None = None


class Findings(Record):
    """What the user's validators made of the end of the transcript: they never run in a workflow.

    Attributes:
        calls: By `fingerprint`, each call's arguments, or what is wrong with them.
        answer: How the answer fails to fit the output type.
    """

    calls: dict[str, Conversion | Text] = Field(default_factory=dict)
    answer: Text | None = None


class Version1Spending(Record):
    """The running totals that version 1 kept beside the transcript, sub-agents' included."""

    tokens: int = 0
    usd: float | None = None
    unpriced: str | None = None
    uncounted: str | None = None


class StepResult(Record):
    """What a step gives back.

    Attributes:
        plan: Set if the workflow's is out of date.
        offer: What the `response` was asked with.
        estimate: Of the cost of the `response`.
        used: By the last attempt of a model call that ends in an `error`.
        paused: The call has no `result`, because its sub-agent waits or has met a limit.
        answer: The hooks' answer to a question, or the value of the tool that ended the run.
        spent: From a worker of version 1 only, as are `verdict` and `recovered`.
    """

    error: Fault | None = None
    assignment: WorkerAssignment | None = Field(
        default=None, validation_alias=AliasChoices("assignment", "seat")
    )
    plan: PlanFacts | None = None
    findings: Findings | None = None
    response: ModelResponse | None = None
    offer: Offer | None = None
    estimate: float | None = None
    used: AttemptUsage | None = None
    result: tuple[ToolResultPart, float] | None = None
    paused: bool = False
    answer: JsonValue = None
    journal: tuple[str, ...] = ()
    spent: Version1Spending | None = None
    verdict: Deny | Literal["ask"] | None = Field(default=None, exclude=True)
    recovered: bool = Field(default=False, exclude=True)
