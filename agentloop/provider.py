"""What the loop sends to any provider and gets back. Adapters translate these to their API."""

from typing import Literal, Protocol, Self, runtime_checkable

from pydantic import Field, model_validator

from agentloop._usage import Usage, sum_reported
from agentloop.errors import ProviderError, ProviderUnavailable
from agentloop.record import Json, Record, Text, is_unset
from agentloop.secret import Secret, credentials_in
from agentloop.transcript import Message, StopReason, Turn

__all__ = [
    "TOOL_SEARCH",
    "AttemptRecord",
    "Declaration",
    "HostedItem",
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
    "sum_reported",
    "supported_hosted_tools",
]

ToolChoice = Literal["auto", "none", "required"]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

TOOL_SEARCH = "search_tools"
"""The name of the tool that an agent with deferred tools gets, to find them with."""


class ToolSchema(Record):
    """A tool as the model sees it.

    Attributes:
        parameters: A bare JSON Schema, with no vendor's envelope.
        strict: Ask the provider to constrain arguments to the schema, where it can.
        deferred: The model is told of it only once a search has found it. Hooks see such tools
            in a request, and a client does only if it `searches_tools`.
    """

    name: str
    description: Text = ""
    parameters: Json
    strict: bool = False
    deferred: bool = Field(default=False, exclude_if=is_unset)


class HostedItem(Record):
    """How to read one type of item, or block, that a hosted tool leaves in a reply.

    Each text here is a path into the item, such as "results.text". It passes through lists.

    Attributes:
        match: The value that such an item has at each of these paths.
        id: Items with one id, such as a call and its result, make one `HostedToolPart`.
        arguments: The path of each argument.
        output: The first of these that leads to anything gives the output.
        sources: The objects that were found, within which `url` and `title` are paths.
        failed: The call failed if any of these paths has its value. True stands for any.
        image: Images in base64, which become `ImagePart`s of the format at `image_format`, or PNG.
    """

    match: Json = Field(min_length=1)
    id: str = "id"
    arguments: dict[str, str] = Field(default_factory=dict)
    output: tuple[str, ...] = ()
    sources: str | None = None
    url: str = "url"
    title: str = "title"
    failed: Json = Field(default_factory=dict)
    image: str | None = None
    image_format: str | None = None


class Declaration(Record):
    """A hosted tool as one API wants it. Values that are named like credentials are scrubbed.

    Attributes:
        tool: Its entry in the request's tools, if it has one.
        fields: Added to the request. Lists grow, and objects are merged.
        headers: Added to the request, after a comma if the header is there already.
        items: What it leaves in a reply.
    """

    tool: Json | None = Field(default=None, repr=False)
    fields: Json = Field(default_factory=dict, repr=False)
    headers: dict[str, str] = Field(default_factory=dict, repr=False)
    items: tuple[HostedItem, ...] = ()


class HostedTool(Record):
    """A capability that the provider runs itself.

    Attributes:
        options: For the adapter to translate, if it knows this `kind`.
        declarations: The tool's own wire form for each API, under its name, such as "responses",
            or under "PROVIDER:API". Where there is one, the adapter need not know the kind.
    """

    kind: str = Field(pattern=r"\S")
    options: Json = Field(default_factory=dict)
    declarations: dict[str, Declaration] = Field(default_factory=dict, exclude_if=is_unset)

    def declaration_for(self, provider: str, api: str) -> Declaration | None:
        """The declaration that applies to this provider and API, if any does."""
        return self.declarations.get(f"{provider}:{api}") or self.declarations.get(api)

    def credentials(self) -> list[Secret]:
        """The values, in its options and declarations, that are named like credentials."""
        declared = [[each.tool, each.fields, each.headers] for each in self.declarations.values()]
        return list(credentials_in([self.options, declared]))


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
    """One call of a model.

    Attributes:
        found_tools: The deferred tools that the conversation has found, in that order.
    """

    messages: tuple[Message, ...]
    system: Text | None = None
    tools: tuple[ToolSchema, ...] = ()
    hosted_tools: tuple[HostedTool, ...] = ()
    max_tokens: int | None = Field(default=None, ge=1)
    output_schema: OutputSchema | None = None
    found_tools: tuple[str, ...] = Field(default=(), exclude_if=is_unset)

    def without_deferred(self) -> Self:
        """This request as the model sees it: its found tools follow the others, as plain ones."""
        deferred = {tool.name: tool for tool in self.tools if tool.deferred}
        if not deferred:
            return self
        tools = [tool for tool in self.tools if not tool.deferred]
        found = [deferred[name] for name in self.found_tools if name in deferred]
        tools += [tool.model_copy(update={"deferred": False}) for tool in found]
        return self.model_copy(update={"tools": tuple(tools)})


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

    Attributes:
        searchable_tools: Set if the provider's search took the place of `search_tools`. These
            tools were left to it, and the request's others were sent in full.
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
    searchable_tools: tuple[str, ...] | None = Field(
        default=None, exclude_if=lambda names: names is None
    )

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
