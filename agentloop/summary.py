"""How a run went. Summaries hold no prompt, reply, argument, result or error message."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Any, Generic, Literal, cast

from pydantic import AfterValidator, Field, computed_field, model_validator
from typing_extensions import TypeVar

from agentloop.errors import OutputInvalid
from agentloop.provider import AttemptRecord, StopReason, Usage
from agentloop.record import Record
from agentloop.transcript import Transcript, final_text

UNKNOWN_TOOL = "(unknown)"
"""The one key under which summaries count every tool name that the model invented."""

Output = TypeVar("Output", default=None)


class ConversationStatus(StrEnum):
    """How a run ended. The first three return, and the others raise."""

    COMPLETED = "completed"
    REFUSED = "refused"
    TRUNCATED = "truncated"
    ITERATION_LIMIT = "iteration_limit"
    DEADLINE_EXCEEDED = "deadline_exceeded"
    TOKEN_LIMIT = "token_limit"
    PROVIDER_ERROR = "provider_error"
    ERROR = "error"
    CANCELLED = "cancelled"
    AWAITING_APPROVAL = "awaiting_approval"
    SPEND_LIMIT = "spend_limit"
    BLOCKED = "blocked"

    @property
    def succeeded(self) -> bool:
        """Whether the run returned."""
        return self in ("completed", "refused", "truncated")

    @property
    def budget_exhausted(self) -> bool:
        """Whether the run reached a limit."""
        return self in ("iteration_limit", "deadline_exceeded", "token_limit", "spend_limit")


class SummaryOptions(Record):
    """What else to report. None of it changes the conversation.

    Attributes:
        timeline: Keep a `TurnRecord` for each model call, and a `Span` for each step.
        stall_threshold: Report a stall once one call, arguments and all, is requested this often.
        warn_at: Fractions of the iteration and time limits at which to warn.
    """

    timeline: bool = False
    stall_threshold: int | None = Field(default=None, ge=2)
    warn_at: Annotated[
        tuple[Annotated[float, Field(gt=0, le=1)], ...],
        AfterValidator(lambda fractions: tuple(sorted(set(fractions)))),
    ] = ()


class ConversationContext(Record):
    """What is known about a run when it starts. Any hook may ask for it as `context`."""

    conversation_id: str
    correlation_id: str | None = None
    parent_id: str | None = None
    agent_name: str | None = None
    provider: str
    model: str
    iteration_limit: int
    deadline_seconds: float | None = None


class TurnRecord(Record):
    """One model call and the tool work that it asked for. `index` counts from 1.

    A `discarded` reply was cut off and left out of the transcript. A call that failed has an
    `error_type`, and no token counts: what it reported is in the summary's `usage`.
    """

    index: int
    model_seconds: float
    tool_seconds: float = 0.0
    stop_reason: StopReason | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost_usd: float | None = None
    attempts: int = 1
    attempt_log: tuple[AttemptRecord, ...] = ()
    tools: tuple[str, ...] = ()
    tool_errors: tuple[str, ...] = ()
    discarded: bool = False
    error_type: str | None = None


class Span(Record):
    """A stretch of a run: one attempt at a model call, a wait before a retry, or a tool call.

    Attributes:
        name: The tool's name, or the error type of an attempt that failed.
        start_seconds: Since the start of the run.
    """

    kind: Literal["attempt", "wait", "tool"]
    name: str | None = None
    start_seconds: float
    seconds: float
    ok: bool = True


class FailureCount(Record):
    """How many attempts failed in one way, whether they were retried or not."""

    error_type: str | None
    phase: str | None
    request_sent: bool | None
    count: int


class Spending(Record):
    """What a run and its sub-agents spent.

    Attributes:
        usd: Each call's reported cost, or else its estimate. None if any call had neither.
    """

    tokens: int = 0
    usd: float | None = None


class ConversationSummary(ConversationContext):
    """The one record that every run ends in. None means unreported or not configured.

    Attributes:
        model: The agent's. After a handoff, this and `provider` say who gave the last reply.
        iterations: The model calls attempted.
        usage: Of this run's own attempts, failed ones too. `input_tokens` includes cached tokens.
        estimated_cost_usd: Of this run's own calls, from an `estimate_cost` hook.
        model_seconds: Includes `retry_wait_seconds`.
        tool_seconds: Wall time, so the sum of `tool_duration_seconds` can be greater.
        error_attempts_sent: The attempts of the last call that may have reached the provider.
        handoffs: The name of each agent that the conversation was handed to in this run.
        compactions: How often a request was shortened further.
        steering_messages: How many messages that were sent to the run it has read.
    """

    status: ConversationStatus
    iterations: int = 0
    elapsed_seconds: float = 0.0
    tool_calls: dict[str, int] = Field(default_factory=dict)
    tool_errors: dict[str, int] = Field(default_factory=dict)
    provider_retries: int = 0
    usage: Usage = Field(default_factory=Usage)
    estimated_cost_usd: float | None = None
    spent: Spending = Field(default_factory=Spending)
    model_seconds: float = 0.0
    tool_seconds: float = 0.0
    retry_wait_seconds: float = 0.0
    tool_duration_seconds: dict[str, float] = Field(default_factory=dict)
    max_repeated_tool_calls: int = 0
    stalled: bool = False
    timeline: tuple[TurnRecord, ...] | None = None
    spans: tuple[Span, ...] | None = None
    error_type: str | None = None
    provider_status_code: int | None = None
    error_phase: str | None = None
    error_request_sent: bool | None = None
    error_request_id: str | None = None
    error_attempts_sent: int | None = None
    failed_attempts: tuple[FailureCount, ...] = ()
    handoffs: tuple[str, ...] = ()
    compactions: int = 0
    steering_messages: int = 0

    @model_validator(mode="before")
    @classmethod
    def _drop_computed(cls, fields: Any) -> Any:
        """Let a saved summary load again."""
        if isinstance(fields, dict) and "cache_hit_rate" in fields:
            return {name: value for name, value in fields.items() if name != "cache_hit_rate"}
        return fields

    @computed_field  # type: ignore[prop-decorator]
    @property
    def cache_hit_rate(self) -> float | None:
        """The share of input tokens read from the cache, if the provider reported reads."""
        if self.usage.cache_read_tokens is None:
            return None
        return min(1.0, self.usage.cache_read_tokens / max(1, self.usage.total_input_tokens))

    @property
    def succeeded(self) -> bool:
        """The same as `status.succeeded`."""
        return self.status.succeeded


@dataclass(frozen=True)
class ConversationResult(Generic[Output]):
    """A run that returned: its transcript and its summary."""

    transcript: Transcript
    summary: ConversationSummary
    _output: Output | OutputInvalid | None = field(default=None, repr=False)
    _text: str | None = field(default=None, repr=False)

    @property
    def text(self) -> str:
        """The final assistant text, or the result of the tool that ended the run."""
        return final_text(self.transcript) if self._text is None else self._text

    @property
    def output(self) -> Output:
        """The answer as `output_type`, or the value of the tool that ended the run, or None.

        Raises:
            OutputInvalid: The model refused or was cut off, so there is no such answer.
        """
        if isinstance(self._output, OutputInvalid):
            raise self._output
        return cast(Output, self._output)
