"""The hooks that an object may implement, each marked with `@hookimpl`.

An implementation names only the arguments that it needs, and may be `async` except where noted.
Each may also ask for `deps`. One that decides may ask for the `transcript`, to read, and for
`notes`, a dict of JSON that is kept in the transcript.

Hooks run in the order given, and those marked `trylast=True` after all others. A watching
hook (`on_...`) that fails is logged and changes nothing.
"""

from contextlib import AbstractContextManager
from typing import Any, Protocol

import pluggy

from agentloop.decisions import Deny, Verdict
from agentloop.errors import ProviderError
from agentloop.provider import AttemptRecord, ModelRequest, ModelResponse, Usage
from agentloop.summary import ConversationContext as Context
from agentloop.summary import ConversationSummary
from agentloop.transcript import Charge, Message, ToolCallPart, ToolResultPart

hookimpl = pluggy.HookimplMarker("agentloop")
hookspec = pluggy.HookspecMarker("agentloop")


class HookSpecs(Protocol):
    """Every hook, with all the arguments that it can ask for."""

    @hookspec
    def on_conversation_start(self, context: Context) -> None:
        """A run begins."""

    @hookspec
    def on_request(self, request: ModelRequest, context: Context) -> None:
        """This request is sent next."""

    @hookspec
    def on_text_delta(self, text: str, context: Context) -> None:
        """A piece of text arrived, in a streamed run."""

    @hookspec
    def on_deltas_discarded(self, context: Context) -> None:
        """The text that arrived for the current request will not be used."""

    @hookspec
    def on_retry(
        self, attempt: AttemptRecord, error: ProviderError, charge: Charge | None, context: Context
    ) -> None:
        """An attempt failed, and another follows."""

    @hookspec
    def on_response(
        self,
        response: ModelResponse,
        discarded: bool,
        estimated_cost_usd: float | None,
        context: Context,
    ) -> None:
        """The model replied."""

    @hookspec
    def on_model_error(self, error: Exception, charge: Charge | None, context: Context) -> None:
        """A model call failed, after any retries."""

    @hookspec
    def on_tool_start(self, call: ToolCallPart, context: Context) -> None:
        """A call has passed every check, and runs next."""

    @hookspec
    def on_tool_end(
        self,
        call: ToolCallPart,
        result: ToolResultPart,
        seconds: float,
        known: bool,
        context: Context,
    ) -> None:
        """A call has its result, whether it ran or not. `known` is false for a made-up tool."""

    @hookspec
    def on_tool_progress(self, call: ToolCallPart, data: Any, context: Context) -> None:
        """A running tool has reported progress."""

    @hookspec
    def on_handoff(self, agent: str, previous: str | None, context: Context) -> None:
        """The conversation was handed to the agent of this name."""

    @hookspec
    def on_compaction(self, tokens_before: int, tokens_after: int, context: Context) -> None:
        """Requests are shorter from now on."""

    @hookspec
    def on_message(self, message: Message, context: Context) -> None:
        """A message that was sent to the run is now in the conversation."""

    @hookspec
    def on_stall(self, tool_name: str, count: int, context: Context) -> None:
        """The model has repeated a call as often as `stall_threshold`."""

    @hookspec
    def on_budget_warning(self, kind: str, used: float, limit: float, context: Context) -> None:
        """The run has passed a `warn_at` fraction of its "iterations" or its "time"."""

    @hookspec
    def on_conversation_end(self, summary: ConversationSummary, context: Context) -> None:
        """The run is over. This is called exactly once, however it ended."""

    @hookspec
    def around_tool(self, call: ToolCallPart, context: Context) -> AbstractContextManager[Any]:
        """Give a context manager to enter in the tool's own thread or task. It only watches, and
        is not async."""

    @hookspec
    def prepare_request(self, request: ModelRequest, context: Context) -> ModelRequest | None:
        """Return a changed copy to send instead. An exception ends the run, with nothing sent."""

    @hookspec
    def before_tool(self, call: ToolCallPart, context: Context) -> Verdict | None:
        """Judge a call. Deny beats ask beats allow, and an exception or other value denies."""

    @hookspec
    def before_prompt(self, message: Message, context: Context) -> Message | Deny | None:
        """Return a changed copy of a user's message, or deny it. An exception denies."""

    @hookspec
    def after_response(
        self, response: ModelResponse, context: Context
    ) -> ModelResponse | Deny | None:
        """Return a changed copy of a reply, or deny it. An exception denies."""

    @hookspec
    def after_tool(
        self, call: ToolCallPart, result: ToolResultPart, is_progress: bool, context: Context
    ) -> ToolResultPart | Deny | None:
        """Return a changed copy of a tool's result or progress, or deny it. An exception denies."""

    @hookspec
    def check_output(self, output: Any, context: Context) -> Deny | None:
        """Deny a typed answer, to send it back for correction. An exception denies."""

    @hookspec
    def recover(self, request: ModelRequest, error: ProviderError, context: Context) -> bool | None:
        """Return True to have a failed call prepared and made again, as a new iteration."""

    @hookspec
    def estimate_cost(
        self, provider: str, model: str, usage: Usage, context: Context
    ) -> float | None:
        """Return a call's cost in US dollars, if you know the model's price. It is not async."""
