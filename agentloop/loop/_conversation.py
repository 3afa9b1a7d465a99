"""A run from start to summary. The transcript alone says what comes next, so resuming is the
same as running."""

from contextlib import suppress
from typing import Any

from agentloop.decisions import check_decisions
from agentloop.errors import (
    AgentLoopError,
    ApprovalRequired,
    Blocked,
    ConfigurationError,
    LoopBudgetExceeded,
    OutputInvalid,
    ProviderError,
    RunCancelled,
    StoreError,
    TranscriptError,
)
from agentloop.events import ConversationEnded, ConversationStarted
from agentloop.loop import _prompts as prompts
from agentloop.loop._run import Run
from agentloop.loop._runtime import Cancelled
from agentloop.loop._steps import Stepper
from agentloop.summary import ConversationResult, ConversationSummary
from agentloop.summary import ConversationStatus as Status
from agentloop.transcript import Transcript


async def converse(run: Run) -> ConversationResult[Any]:
    """Carry out a run. However it ends, it makes one summary and tells the hooks."""
    try:
        await _open(run)
        status, output, text = await Stepper(run).until_done()
        summary = await _close(run, status, None)
    except BaseException as error:
        if not (isinstance(error, Cancelled) and error.requested):
            await _fail(run, error)
            raise
        await _fail(run, cancelled := RunCancelled("The run was cancelled."))
        raise cancelled from None
    if isinstance(output, OutputInvalid):
        output.summary, output.transcript = summary, run.transcript
    run.result = ConversationResult(run.transcript, summary, output, text)
    return run.result


async def _open(run: Run) -> None:
    transcript = run.transcript
    run.emit(ConversationStarted(run.context))
    await run.announce()
    run.runtime.hold()
    run.stage = "held"
    transcript.check_invariants()
    own_charges = len(transcript.charges)
    has_new_prompt = await prompts.guard_given(run)
    own_charges = len(transcript.charges) - own_charges  # a guard may have called a model
    await run.runtime.open()
    run.stage = "open"
    if run.tally.first_charge is None:
        run.tally.first_charge = len(transcript.charges) - own_charges
    if not (run.prompt or transcript.messages or transcript.inbox):
        raise TranscriptError("The transcript is empty, and nothing is stored under its id.")
    if run.decisions:  # a prompt gives up the calls that wait
        check_decisions(run.decisions, Transcript() if run.prompt else transcript)
    _identify(run)
    if run.prompt:
        has_new_prompt = await prompts.add_prompt(run, run.prompt)
    if has_new_prompt:
        prompts.start_budget(run)
    prompts.remember_output(run, has_new_prompt)
    await run.runtime.ready()


def _identify(run: Run) -> None:
    context, known = run.context, run.transcript.identity
    if known is None or known.conversation_id != context.conversation_id:
        run.record(prompts.identity_of(run))
    elif known.parent_id and not context.parent_id and known.agent_name != context.agent_name:
        raise ConfigurationError(
            f"The conversation {known.conversation_id!r} is that of the sub-agent "
            f"{known.agent_name!r}. Resume its parent, {known.parent_id!r}, instead."
        )


def _status_of(error: BaseException) -> Status:
    match error:
        case LoopBudgetExceeded() if error.status:
            return error.status
        case ApprovalRequired():
            return Status.AWAITING_APPROVAL
        case Blocked():
            return Status.BLOCKED
        case ProviderError():
            return Status.PROVIDER_ERROR
        case Exception() if not isinstance(error, RunCancelled):
            return Status.ERROR
    return Status.CANCELLED


async def _fail(run: Run, error: BaseException) -> None:
    """End the run. Its error, or any that arrives meanwhile, gets the summary and transcript."""
    try:
        if run.summary is None:
            status, limit = _status_of(error), run.ledger.limit
            if status is Status.SPEND_LIMIT and limit and run.ledger.own_objection():
                prompts.start_budget(run)  # whoever goes on from here means to spend again
            await _close(run, status, error)
    except BaseException as later:
        error = later
        raise
    finally:
        prompts.keep_unsent(run)
        _attach(error, run)


def _attach(error: Any, run: Run) -> None:
    """Leave a user's exception alone if it has its own use for these names."""
    summary = getattr(error, "summary", None)
    is_ours = isinstance(summary, ConversationSummary) or isinstance(error, AgentLoopError)
    if is_ours or not (hasattr(error, "summary") or hasattr(error, "transcript")):
        with suppress(AttributeError):  # a frozen exception
            error.summary, error.transcript = run.summary, run.transcript


async def _close(run: Run, status: Status, error: BaseException | None) -> ConversationSummary:
    """Store and announce the summary. If the store fails, that is how the run ended."""
    now = run.runtime.now()
    run.tally.interrupt(error, now)

    def summarise(failure: StoreError | None) -> ConversationSummary:
        ending = (Status.ERROR, failure) if failure else (status, error)
        return run.tally.summary(run.context, *ending, run.transcript, now)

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
        run.emit(ConversationEnded(summary))
        await run.announce(save=False)
    return summary
