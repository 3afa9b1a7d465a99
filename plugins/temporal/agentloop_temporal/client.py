"""Starts and steers conversations from any process. It needs no agent, key or `deps`."""

import asyncio
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, Generic, cast

from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.common import RawValue, WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from agentloop.decisions import Decision
from agentloop.errors import (
    ApprovalRequired,
    ConfigurationError,
    ConversationBusy,
    OutputInvalid,
    StoreError,
    check_types,
)
from agentloop.summary import ConversationResult, Output
from agentloop.tools import output_spec
from agentloop.transcript import Message, Prompt, Transcript
from agentloop_temporal import logs
from agentloop_temporal.deps import DepsResolver, resolve_deps
from agentloop_temporal.orders import OrderWriter
from agentloop_temporal.records import Order, Outcome, Position, Receipt, Start, Status
from agentloop_temporal.steps import ConversationConfig
from agentloop_temporal.transfer import ChunkedPayload, Handle, pack, patiently, read_lines, unpack
from agentloop_temporal.workflow import BUSY, CLOSED, WORKFLOW_NAME

# A worker that takes over a conversation replays its history within one workflow task.
TASK_TIMEOUT = timedelta(seconds=30)
POLL_SECONDS = 0.02, 2.0
RECEIPT_POLL_SECONDS = 0.1
BROKEN_OFF = (WorkflowExecutionStatus.TERMINATED, WorkflowExecutionStatus.FAILED)


class Conversation(Generic[Output]):
    """One conversation, from `Conversations.start` or `Conversations.get`.

    `cancel` and `close` return at once. The other methods wait until some worker is up.

    Attributes:
        id: The conversation's, which is also its workflow's.
    """

    def __init__(self, handle: Handle, output_type: Any, orders: OrderWriter) -> None:
        self.id, self._handle, self._orders = handle.id, handle, orders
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
        transcript, outcome = await self._read(await self._ended())
        assert isinstance(outcome, Outcome)  # noqa: S101
        if outcome.error or outcome.summary is None:
            raise _error_of(outcome, transcript)
        try:
            output = await self._output_of(outcome, transcript)
        except OutputInvalid as error:
            output, error.summary, error.transcript = error, outcome.summary, transcript
        text = outcome.tool_output.text if outcome.tool_output else None
        return ConversationResult(transcript, outcome.summary, output, text)

    async def _output_of(self, outcome: Outcome, transcript: Transcript) -> Any:
        if outcome.no_output:
            raise outcome.no_output.error()
        deps = await self._deps(None) if self._output else None
        if outcome.tool_output:
            with suppress(OutputInvalid):  # the tool may return something else than the model would
                if self._output:
                    return self._output.check(outcome.tool_output.text, deps)
            return outcome.tool_output.value
        return self._output and self._output._replace(context=deps).parse(transcript.messages[-1])

    async def _deps(self, key: str | None) -> object:
        """For what runs in this process: guards, and the validators of an output type."""
        if self._orders.deps is None:
            return None
        return await resolve_deps(self._orders.deps, key or (await self._position()).deps_key)

    async def send(self, prompt: Prompt, *, deps_key: str | None = None) -> None:
        """Give the user's next message to the run that is under way, or else begin a run with it.

        The message is stored when this returns. Calls that wait are answered as not run.

        Args:
            prompt: The message.
            deps_key: For this run and later ones.

        Raises:
            Blocked: A guard denied it. If it begins a run, a worker's guard ends that run instead.
            ConversationBusy: A run with another `deps_key` is under way.
        """
        await self._order(await self._orders.prompt(prompt, await self._deps(deps_key)), deps_key)

    async def resume(
        self, decisions: Mapping[str, Decision] | None = None, *, deps_key: str | None = None
    ) -> None:
        """Begin a run where the last one stopped: for approval, or by an error or cancellation.

        Args:
            decisions: For each waiting call's id: True, False, `Allow(arguments=)`, `Deny(reason)`,
                or an external tool's `Result(value)`.
            deps_key: For this run and later ones.

        Raises:
            ConversationBusy: A run is under way.
        """
        position = await self._position()
        if position.status.state == "running":
            raise ConversationBusy(BUSY)
        transcript = (await self._read(position))[0] if decisions else Transcript()
        order = await self._orders.decisions(
            decisions or {}, transcript, await self._deps(deps_key)
        )
        await self._order(order, deps_key)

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
        lines = [
            each.decode() for each in await read_lines(self._handle, "journal", 0, position.lines)
        ]
        for entry in logs.entries_in(lines):
            transcript.apply(entry)
        last = logs.read_line(lines[-1]) if lines else None
        if isinstance(last, Outcome) and last.unguarded:
            accepted = transcript.accepted
            for entry in last.unguarded:
                if isinstance(entry, Message) and entry.written_by_user:
                    transcript.add_user_message(entry)
                else:
                    transcript.apply(entry)
            transcript.accepted = accepted
        return transcript, last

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

    async def _order(self, order: Order, deps_key: str | None) -> None:
        check_types(deps_key=(deps_key, str))
        order = order.model_copy(update={"deps_key": deps_key})
        receipt = Receipt(state="unknown")
        while receipt.state == "unknown":
            receipt = await self._deliver(
                ChunkedPayload(order), bool(order.prompt or order.decisions)
            )
        if receipt.error:
            raise receipt.error.error()

    async def _deliver(self, order: ChunkedPayload, needs_room: bool) -> Receipt:
        position, key = await self._position(), uuid.uuid4().hex
        if needs_room:
            logs.check_room(position.room, order.size)
        try:
            await order.post(self._handle)
            await self._handle.signal("order", args=[key, order.payload])
        except RPCError as error:
            if error.status is not RPCStatusCode.NOT_FOUND:
                raise
            raise ConfigurationError(CLOSED) from None
        query = partial(self._handle.query, "receipt", key, result_type=RawValue)
        while True:
            receipt = unpack(Receipt, await patiently(self._handle, query))
            if receipt.state != "pending":
                return receipt
            await asyncio.sleep(RECEIPT_POLL_SECONDS)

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
        error.calls = tuple(transcript.waiting_calls())
    return cast(Exception, error)


class Conversations:
    """The conversations that the workers of one task queue serve.

    Args:
        client: A connected Temporal client.
        task_queue: The queue that the workers are given.
        guards: Hooks whose `before_prompt` and `after_tool` see each prompt and each external
            tool's result in this process, before Temporal stores it.
        deps: Gives the `deps` for a `deps_key`, if those guards or an output type need them.
    """

    def __init__(
        self,
        client: Client,
        *,
        task_queue: str,
        guards: Iterable[object] = (),
        deps: DepsResolver | None = None,
    ) -> None:
        self._client, self._task_queue = client, task_queue
        self._orders = OrderWriter(guards, deps)

    async def start(
        self,
        agent: str,
        prompt: Prompt | Transcript,
        *,
        output_type: type[Output] | None = None,
        conversation_id: str | None = None,
        correlation_id: str | None = None,
        parent_id: str | None = None,
        deps_key: str | None = None,
    ) -> Conversation[Output]:
        """Begin a conversation, which stays open until you `close` it. No worker need be up.

        Args:
            agent: The `name` of an agent on the workers.
            prompt: The first message, or a transcript to go on from.
            output_type: For the answer of each run. The workers must list it too.
            conversation_id: Random by default. One that is in use is refused.
            correlation_id: Yours, to group runs.
            parent_id: The conversation that this one works for.
            deps_key: What the workers find the `deps` by, for this run and later ones.
        """
        if not isinstance(agent, str):
            raise ConfigurationError("Pass the agent's name: the agent itself is on the workers.")
        check_types(deps_key=(deps_key, str))
        deps = await resolve_deps(self._orders.deps, deps_key) if self._orders.deps else None
        order = ChunkedPayload(await self._orders.first(prompt, deps))
        logs.check_room(logs.MAX_JOURNAL_BYTES, order.size)
        config = ConversationConfig(
            agent=agent,
            correlation_id=correlation_id,
            parent_id=parent_id,
            output=None if output_type is None else output_spec(output_type).schema,
            output_is_type=not isinstance(output_type, dict | None),
            output_schema=output_type if isinstance(output_type, dict) else None,
            deps_key=deps_key,
        )
        try:
            handle = await self._client.start_workflow(
                WORKFLOW_NAME,
                args=[pack(Start(config=config)), order.payload],
                id=conversation_id or uuid.uuid4().hex,
                task_queue=self._task_queue,
                task_timeout=TASK_TIMEOUT,
                id_reuse_policy=WorkflowIDReusePolicy.ALLOW_DUPLICATE_FAILED_ONLY,
            )
        except WorkflowAlreadyStartedError:
            message = f"The conversation {conversation_id!r} exists: reach it with get()."
            raise ConversationBusy(message) from None
        await order.post(handle)
        return self.get(handle.id, output_type=output_type)

    def get(
        self, conversation_id: str, *, output_type: type[Output] | None = None
    ) -> Conversation[Output]:
        """A conversation that was started anywhere. Name its `output_type` to read its output."""
        handle = self._client.get_workflow_handle(conversation_id)
        return Conversation(handle, output_type, self._orders)
