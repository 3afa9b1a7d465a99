"""A run from start to summary. The transcript alone says what comes next, so resuming is the
same as running."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from agentloop.decisions import check_decisions
from agentloop.errors import (
    ApprovalRequired,
    LoopBudgetExceeded,
    OutputInvalid,
    ProviderError,
    StoreError,
    TranscriptError,
)
from agentloop.events import ConversationEnded, ConversationStarted, Event
from agentloop.loop._batch import Batch
from agentloop.loop._run import Run
from agentloop.loop._turn import Turns
from agentloop.provider import StopReason
from agentloop.summary import ConversationResult, ConversationSummary
from agentloop.summary import ConversationStatus as Status
from agentloop.tools import CORRECTION
from agentloop.transcript import Message

OUTPUT_CORRECTIONS = 2

_ENDINGS = {StopReason.REFUSAL: Status.REFUSED, StopReason.MAX_TOKENS: Status.TRUNCATED}


async def converse(run: Run) -> AsyncGenerator[Event, None]:
    """Yield a run's events. However it ends, it makes one summary and tells the hooks."""
    run.begun = True
    try:
        started = await run.emit(ConversationStarted(run.context))
        await _open(run)
        yield started
        turns, ending = Turns(run), None
        while ending is None:
            last = run.transcript.messages[-1]
            if calls := run.transcript.pending_tool_calls():
                work = Batch(run).perform(calls)
            elif last.role == "user" or last.stop_reason is StopReason.PAUSED:
                work = turns.take()
            else:
                ending = _conclude(run, last)
                continue
            async with aclosing(work) as events:
                async for event in events:
                    yield event
            for warning in run.tally.warnings(run.context, run.runtime.now()):
                yield await run.emit(warning)
        status, output = ending
        summary = await _close(run, status, None)
    except BaseException as error:
        await _fail(run, error)
        raise
    if isinstance(output, OutputInvalid):
        output.summary, output.transcript = summary, run.transcript
    run.result = ConversationResult(run.transcript, summary, output)
    yield ConversationEnded(summary)


async def _open(run: Run) -> None:
    run.transcript.check_invariants()
    await run.runtime.open(run.transcript)
    pending = [] if run.prompt else [call.id for call in run.transcript.pending_tool_calls()]
    check_decisions(run.decisions, pending)
    if run.prompt:
        for result in run.transcript.closing_results():
            run.record(result)
        run.record(run.prompt)
    if not run.transcript.messages:
        raise TranscriptError("The transcript is empty, and nothing is stored under its id.")


def _conclude(run: Run, answer: Message) -> tuple[Status, Any] | None:
    """The status and output of a final answer, or None after asking for a correction."""
    status = _ENDINGS.get(answer.stop_reason or StopReason.END_TURN, Status.COMPLETED)
    if run.output is None:
        return status, None
    if status is not Status.COMPLETED:
        return status, OutputInvalid(f"The run has no output, because it ended as {status}.")
    try:
        return status, run.output.parse(answer)
    except OutputInvalid as problem:
        # Recorded even when we give up, so that a resume asks the model again.
        correction = f"{CORRECTION} {problem}\nSend the corrected JSON only."
        run.record(Message.from_prompt(correction))
        run.tally.corrections += 1
        if run.tally.corrections > OUTPUT_CORRECTIONS:
            raise OutputInvalid(f"The model's answer still does not fit: {problem}") from None
    return None


def _status_of(error: BaseException) -> Status:
    if isinstance(error, LoopBudgetExceeded) and error.status:
        return error.status
    if isinstance(error, ApprovalRequired):
        return Status.AWAITING_APPROVAL
    if isinstance(error, ProviderError):
        return Status.PROVIDER_ERROR
    return Status.ERROR if isinstance(error, Exception) else Status.CANCELLED


async def _fail(run: Run, error: BaseException) -> None:
    """End the run. Its error, or any that arrives meanwhile, gets the summary and transcript."""
    try:
        if run.prompt and not run.transcript.messages:
            run.transcript.apply(run.prompt)
        if run.summary is None:
            await _close(run, _status_of(error), error)
    except BaseException as later:
        error = later
        raise
    finally:
        with suppress(AttributeError):  # a frozen exception
            error.summary, error.transcript = run.summary, run.transcript  # type: ignore[attr-defined]


async def _close(run: Run, status: Status, error: BaseException | None) -> ConversationSummary:
    """Store and announce the summary. If the store fails, that is how the run ended."""
    now = run.runtime.now()
    run.tally.interrupt(error, now)

    def summarise(failure: StoreError | None) -> ConversationSummary:
        ending = (Status.ERROR, failure) if failure else (status, error)
        return run.tally.summary(run.context, *ending, run.ledger.spent, now)

    failure = None
    try:
        await run.runtime.close(summarise, patient=status is not Status.CANCELLED)
    except StoreError as caught:
        # A cancellation must stay one, and the store's first complaint is the best.
        hidden = isinstance(error, StoreError) or status is Status.CANCELLED
        failure = None if hidden else caught
        if failure:
            raise
    except BaseException:  # the interruption may have come before the write began
        with suppress(StoreError):
            await run.runtime.close(summarise, patient=False)
        raise
    finally:
        run.summary = summary = summarise(failure)
        await run.emit(ConversationEnded(summary))
    return summary
