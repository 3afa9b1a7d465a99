"""Starts and steers conversations from any process. It needs no agent, key or `deps`."""

import asyncio
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, Generic, cast

from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.common import RawValue, WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from agentloop._local.runtime import new_id
from agentloop.decisions import Deny, check_decisions
from agentloop.errors import (
    ApprovalRequired,
    ConfigurationError,
    ConversationBusy,
    OutputInvalid,
    StoreError,
    TranscriptError,
)
from agentloop.summary import ConversationResult, Output
from agentloop.tools import output_spec
from agentloop.transcript import Message, Prompt, ToolStart, Transcript
from agentloop_temporal import logs
from agentloop_temporal.records import Brief, Order, Outcome, Position, Reply, Start, Status
from agentloop_temporal.transfer import Handle, Parcel, pack, patiently, read_lines, unpack
from agentloop_temporal.workflow import BUSY, CLOSED, WORKFLOW_NAME

# A worker that takes over a conversation replays its history within one workflow task.
TASK_TIMEOUT = timedelta(seconds=30)
POLL_SECONDS = 0.02, 2.0
BROKEN_OFF = (WorkflowExecutionStatus.TERMINATED, WorkflowExecutionStatus.FAILED)


class Conversation(Generic[Output]):
    """One conversation, from `Conversations.start` or `Conversations.get`.

    `cancel` and `close` return at once. The other methods wait until some worker is up.

    Attributes:
        id: The conversation's, which is also its workflow's.
    """

    def __init__(self, handle: Handle, output_type: Any) -> None:
        self.id, self._handle = handle.id, handle
        self._output = None if output_type is None else output_spec(output_type)

    async def status(self) -> Status:
        """Where the conversation stands."""
        return (await self._position()).status

    async def transcript(self) -> Transcript:
        """The conversation so far."""
        return (await self._read(await self._position()))[0]

    async def result(self) -> ConversationResult[Output]:
        """Wait for the latest run to end, and return or raise as `Agent.run_result` does.

        Raises:
            RunCancelled: The run was cancelled.
        """
        position = await self._ended()
        transcript, outcome = await self._read(position)
        assert isinstance(outcome, Outcome)  # noqa: S101
        if outcome.error or outcome.summary is None:
            raise _error_of(outcome, transcript)
        output: Any = None
        if self._output:
            try:
                if outcome.no_output:
                    raise outcome.no_output.error()
                output = self._output.parse(transcript.messages[-1])
            except OutputInvalid as error:
                output, error.summary, error.transcript = error, outcome.summary, transcript
        return ConversationResult(transcript, outcome.summary, output)

    async def send(self, prompt: Prompt) -> None:
        """Begin a run with the user's next message. Calls that wait are answered as not run.

        Raises:
            ConversationBusy: A run is under way.
        """
        await self._order(Order(prompt=Message.from_prompt(prompt)))

    async def resume(self, decisions: Mapping[str, bool | Deny] | None = None) -> None:
        """Begin a run where the last one stopped: for approval, or by an error or cancellation.

        Args:
            decisions: For each waiting call's id: True, False or `Deny(reason)`.

        Raises:
            ConversationBusy: A run is under way.
        """
        decisions = dict(decisions or {})
        check_decisions(decisions, decisions)  # their kinds: the workflow knows which calls wait
        await self._order(Order(decisions=decisions))

    async def cancel(self) -> None:
        """Stop the run that is under way, if any. The conversation can go on afterwards."""
        await self._signal("cancel")

    async def close(self) -> None:
        """Take no more messages. The workflow ends once nothing runs, or waits uncancelled."""
        await self._signal("close")

    async def _signal(self, name: str) -> None:
        try:
            await self._handle.signal(name)
        except RPCError as error:
            if error.status is not RPCStatusCode.NOT_FOUND:
                raise
            with self._known():  # it is fine if the workflow has ended
                await self._handle.describe()

    async def _position(self) -> Position:
        async def query() -> RawValue:
            # No worker may ever answer for a workflow that was stopped from outside.
            if (status := (await self._handle.describe()).status) in BROKEN_OFF:
                raise StoreError(
                    f"The workflow of {self.id!r} is {status.name.lower()}, and cannot be read. "
                    "Its history in Temporal shows why. Cancelling keeps a conversation readable."
                )
            return cast(RawValue, await self._handle.query("position", result_type=RawValue))

        with self._known():
            return unpack(Position, await patiently(self._handle, query))

    async def _read(self, position: Position) -> tuple[Transcript, logs.Line | None]:
        transcript = Transcript()
        lines = await read_lines(self._handle, "journal", 0, position.lines)
        return transcript, logs.apply(lines, transcript)

    async def _ended(self) -> Position:
        """Poll the server, which troubles no worker, and confirm once the workflow is idle."""
        began, (least, most) = time.monotonic(), POLL_SECONDS
        while True:
            with self._known():
                described = await patiently(self._handle, self._handle.describe)
            facts = described.raw_description
            busy = facts.pending_activities or facts.HasField("pending_workflow_task")
            if not busy or described.status is not WorkflowExecutionStatus.RUNNING:
                if (position := await self._position()).status.state != "running":
                    return position
            await asyncio.sleep(min(least + (time.monotonic() - began) / 10, most))

    async def _order(self, order: Order) -> None:
        position, parcel = await self._position(), Parcel(order)
        if position.status.state == "running":
            raise ConversationBusy(BUSY)
        if order.prompt:
            logs.check_room(position.room, parcel.size)
        key = new_id()
        try:
            await parcel.post(self._handle)
            await self._handle.signal("order", args=[key, parcel.label])
        except RPCError as error:
            if error.status is not RPCStatusCode.NOT_FOUND:
                raise
            raise ConfigurationError(CLOSED) from None
        receipt = partial(self._handle.query, "receipt", key, result_type=RawValue)
        if refusal := unpack(Reply, await patiently(self._handle, receipt)).error:
            raise refusal.error()

    @contextmanager
    def _known(self) -> Iterator[None]:
        try:
            yield
        except RPCError as error:
            if error.status is not RPCStatusCode.NOT_FOUND:
                raise
            message = f"Temporal has no conversation {self.id!r}, or has deleted it by now."
            raise ConfigurationError(message) from None


def _error_of(outcome: Outcome, transcript: Transcript) -> Exception:
    error = cast(Any, outcome.error).error()
    error.summary, error.transcript = outcome.summary, transcript
    if isinstance(error, ApprovalRequired):
        error.calls = tuple(c for c in transcript.pending_tool_calls() if c.id in outcome.waiting)
    return cast(Exception, error)


class Conversations:
    """The conversations that the workers of one task queue serve."""

    def __init__(self, client: Client, *, task_queue: str) -> None:
        self._client, self._task_queue = client, task_queue

    async def start(
        self,
        agent: str,
        prompt: Prompt | Transcript,
        *,
        output_type: type[Output] | None = None,
        conversation_id: str | None = None,
        correlation_id: str | None = None,
        parent_id: str | None = None,
    ) -> Conversation[Output]:
        """Begin a conversation, which stays open until you `close` it. No worker need be up.

        Args:
            agent: The `name` of an agent on the workers.
            prompt: The first message, or a transcript to go on from.
            output_type: For the answer of each run. The workers must list it too.
            conversation_id: Random by default. One that is in use is refused.
            correlation_id: Yours, to group runs.
            parent_id: The conversation that this one works for.
        """
        if not isinstance(agent, str):
            raise ConfigurationError("Pass the agent's name: the agent itself is on the workers.")
        parcel = Parcel(_first_order(prompt))
        logs.check_room(logs.MAX_JOURNAL_BYTES, parcel.size)
        brief = Brief(
            agent=agent,
            correlation_id=correlation_id,
            parent_id=parent_id,
            output=None if output_type is None else output_spec(output_type).schema,
            output_is_type=not isinstance(output_type, dict | None),
        )
        try:
            handle = await self._client.start_workflow(
                WORKFLOW_NAME,
                args=[pack(Start(brief=brief)), parcel.label],
                id=conversation_id or new_id(),
                task_queue=self._task_queue,
                task_timeout=TASK_TIMEOUT,
                id_reuse_policy=WorkflowIDReusePolicy.ALLOW_DUPLICATE_FAILED_ONLY,
            )
        except WorkflowAlreadyStartedError:
            message = f"The conversation {conversation_id!r} exists: reach it with get()."
            raise ConversationBusy(message) from None
        await parcel.post(handle)
        return self.get(handle.id, output_type=output_type)

    def get(
        self, conversation_id: str, *, output_type: type[Output] | None = None
    ) -> Conversation[Output]:
        """A conversation that was started anywhere. Name its `output_type` to read its output."""
        return Conversation(self._client.get_workflow_handle(conversation_id), output_type)


def _first_order(start: Prompt | Transcript) -> Order:
    if not isinstance(start, Transcript):
        return Order(entries=(Message.from_prompt(start),))
    start.check_invariants()
    if not start.messages:
        raise TranscriptError("The transcript is empty.")
    return Order(entries=(*start.messages, *(ToolStart(call_id=c) for c in start.started_calls)))
