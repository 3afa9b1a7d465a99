"""What the loop sends to any provider and gets back. Adapters translate these to their API."""

from typing import Annotated, Literal, Protocol, Self, TypeVar, runtime_checkable

from pydantic import Field, model_validator

from agentloop.errors import ProviderError, ProviderUnavailable
from agentloop.record import Json, Record, Text
from agentloop.transcript import Message, StopReason, Turn

__all__ = [
    "AttemptRecord",
    "HostedTool",
    "LLMClient",
    "ModelOptions",
    "ModelRequest",
    "ModelResponse",
    "OutputSchema",
    "ReasoningEffort",
    "StopReason",
    "ToolChoice",
    "ToolSchema",
    "Usage",
    "supported_hosted_tools",
]

ToolChoice = Literal["auto", "none", "required"]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Number = TypeVar("Number", int, float)
Detail = TypeVar("Detail")
# Most replies report few of these, so they are written out only when they are set.
_IfReported = Annotated[Detail | None, Field(exclude_if=lambda value: value is None)]


class ToolSchema(Record):
    """A tool as the model sees it.

    Attributes:
        parameters: A bare JSON Schema, with no vendor's envelope.
        strict: Ask the provider to constrain arguments to the schema, where it can.
    """

    name: str
    description: Text = ""
    parameters: Json
    strict: bool = False


class HostedTool(Record):
    """A capability that the provider runs itself, with options for its adapter to translate."""

    kind: str = Field(pattern=r"\S")
    options: Json = Field(default_factory=dict)


class OutputSchema(Record):
    """The JSON Schema, with an object at its root, that the final answer must fit."""

    name: str
    json_schema: Json


class ModelOptions(Record):
    """How the model should answer. What is left unset is not sent.

    Attributes:
        tool_choice: In a run, "required" holds until the model has called a tool.
        cache: Prompt caching. None leaves it to the adapter.
        extra_body: Vendor fields, merged into the request's JSON.
        extra_headers: Vendor headers.
    """

    temperature: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    stop_sequences: tuple[Text, ...] = ()
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: ReasoningEffort | None = None
    cache: bool | None = None
    extra_body: Json = Field(default_factory=dict)
    extra_headers: dict[str, str] = Field(default_factory=dict, repr=False)


class ModelRequest(ModelOptions):
    """One call of a model."""

    messages: tuple[Message, ...]
    system: Text | None = None
    tools: tuple[ToolSchema, ...] = ()
    hosted_tools: tuple[HostedTool, ...] = ()
    max_tokens: int | None = Field(default=None, ge=1)
    output_schema: OutputSchema | None = None


def add_reported(first: Number | None, second: Number | None) -> Number | None:
    """Add values of which either may be unreported. The sum is None only if both are."""
    return second if first is None else first if second is None else first + second


class Usage(Record):
    """Tokens and money, as the provider reported them. None means unreported, never zero.

    Attributes:
        reasoning_tokens: The part of `output_tokens` that was spent on reasoning.
        input_includes_cached: Whether `input_tokens` counts the cache reads and writes.
        cache_write_1h_tokens: The part of `cache_write_tokens` that is kept for an hour.
        input_audio_tokens: The part of the fresh input that was audio.
        output_audio_tokens: The part of `output_tokens` that was audio.
        web_searches: Those that the provider ran and bills. So are `file_searches`, and
            `code_executions`, which counts the sandbox sessions or calls that are billed.
        service_tier: In the provider's words, such as "priority", "flex" or "batch".
        speed: Such as "fast", where the provider sells that apart from the tier.
        region: Where the model was made to run, such as "us", if the reply says.
        host: The server that answered, if it is not the provider's own. Its prices may differ.
            This and the three before it describe one call, so a sum has none of them.
    """

    input_tokens: int = Field(default=0, ge=0)
    output_tokens: int = Field(default=0, ge=0)
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    cost_usd: float | None = None
    input_includes_cached: bool = False
    cache_write_1h_tokens: _IfReported[int] = None
    input_audio_tokens: _IfReported[int] = None
    output_audio_tokens: _IfReported[int] = None
    web_searches: _IfReported[int] = None
    file_searches: _IfReported[int] = None
    code_executions: _IfReported[int] = None
    service_tier: _IfReported[str] = None
    speed: _IfReported[str] = None
    region: _IfReported[str] = None
    host: _IfReported[str] = None

    @property
    def total_input_tokens(self) -> int:
        """All input, fresh and cached, whichever way it was reported."""
        if self.input_includes_cached:
            return self.input_tokens
        return self.input_tokens + (self.cache_read_tokens or 0) + (self.cache_write_tokens or 0)

    @property
    def total_tokens(self) -> int:
        """All input and output."""
        return self.total_input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        """The sum, whose `input_tokens` always includes cached tokens."""
        return Usage(
            input_tokens=self.total_input_tokens + other.total_input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            input_includes_cached=True,
            **{name: add_reported(getattr(self, name), getattr(other, name)) for name in _AMOUNTS},
        )


_AMOUNTS = (
    "cache_read_tokens",
    "cache_write_tokens",
    "cache_write_1h_tokens",
    "reasoning_tokens",
    "input_audio_tokens",
    "output_audio_tokens",
    "web_searches",
    "file_searches",
    "code_executions",
    "cost_usd",
)


class AttemptRecord(Record):
    """One attempt at a call. `attempt` counts from 1, and `wait_seconds` is the pause after it."""

    attempt: int = Field(ge=1)
    ok: bool
    error_type: str | None = None
    status_code: int | None = None
    phase: str | None = None
    request_sent: bool | None = None
    request_id: str | None = None
    wait_seconds: float = 0.0

    @classmethod
    def failure(cls, attempt: int, error: BaseException, wait_seconds: float = 0.0) -> Self:
        """The record of an attempt that raised `error`."""
        known = error if isinstance(error, ProviderError) else ProviderError("")
        return cls(
            attempt=attempt,
            ok=False,
            error_type=type(error).__name__,
            status_code=known.status_code,
            phase=known.phase,
            request_sent=known.request_sent,
            request_id=known.request_id,
            wait_seconds=wait_seconds,
        )


class ModelResponse(Turn):
    """A model's reply.

    A reply with a tool call has the stop reason `TOOL_USE` unless it was cut off, and only a
    reply that was cut off may be empty. `attempt_log` is empty if the first attempt succeeded.
    """

    stop_reason: StopReason
    usage: Usage = Field(default_factory=Usage)
    model: str = ""
    provider: str = ""
    raw_stop_reason: str | None = None
    request_id: str | None = None
    attempts: int = Field(default=1, ge=1)
    retry_wait_seconds: float = 0.0
    attempt_log: tuple[AttemptRecord, ...] = ()

    @model_validator(mode="after")
    def _agree_with_content(self) -> Self:
        if self.stop_reason is not StopReason.MAX_TOKENS:
            if not self.content:
                raise ValueError("content may be empty only when stop_reason is MAX_TOKENS")
            if self.tool_calls:
                self.__dict__["stop_reason"] = StopReason.TOOL_USE
        return self

    def failure(self) -> ProviderError | None:
        """The error that this reply stands for, if its stop reason is `ERROR`."""
        if self.stop_reason is not StopReason.ERROR:
            return None
        error = ProviderUnavailable(
            f"{self.provider} ended its reply with an error ({self.raw_stop_reason}).",
            provider=self.provider,
            request_id=self.request_id,
            phase="body",
            request_sent=True,
        )
        error.usage, error.model = self.usage, self.model
        return error

    def to_message(self) -> Message:
        """This reply as the next message of a transcript."""
        return Message(
            role="assistant", content=self.content, origin=self.origin, stop_reason=self.stop_reason
        )


@runtime_checkable
class LLMClient(Protocol):
    """All that a provider must have.

    It may also have `acomplete`, `stream`, `astream`, `close`, `aclose`, `hosted_tools`,
    `reports_cost`, `native_output` and `offline`. The core fills in for those that it lacks.
    """

    @property
    def name(self) -> str:
        """The provider's name."""

    @property
    def model(self) -> str:
        """The model's name."""

    def complete(self, request: ModelRequest) -> ModelResponse:
        """Make one attempt. Raise a `ProviderError` if it fails."""


def supported_hosted_tools(client: object) -> frozenset[str]:
    """The kinds of hosted tool that `client` can run. One that says nothing runs none."""
    return frozenset(getattr(client, "hosted_tools", None) or ())
