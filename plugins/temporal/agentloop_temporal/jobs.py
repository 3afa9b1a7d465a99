"""Workflow code that follows a model call or a tool call on a worker, and copes with its loss."""

from collections.abc import Iterator
from contextlib import aclosing
from typing import cast

from temporalio import workflow

from agentloop import events
from agentloop.client import Steps
from agentloop.errors import ProviderError, ProviderTimeout
from agentloop.provider import ModelResponse
from agentloop.retry import Retry, attempts
from agentloop.transcript import OUTCOME_UNKNOWN, Offer, ToolCallPart, ToolResultPart
from agentloop_temporal.dispatch import MAX_TRIES, Dispatcher, Job
from agentloop_temporal.faults import WorkerLost
from agentloop_temporal.steps import AttemptNote, AttemptUsage, Findings, StepResult, Task
from agentloop_temporal.timing import WorkflowClock

LOST = "The worker that was calling the model was lost."
LATE = "The model did not answer before the deadline."


class ModelCall:
    """The steps of one model call, with one attempt log for as many workers as it takes.

    Attributes:
        estimate: The cost of the attempt that has just ended, which the loop asks for next.
        offer: What the worker asked the model with.
    """

    estimate: float | None = None
    offer: Offer | None = None

    def __init__(self, dispatcher: Dispatcher, clock: WorkflowClock) -> None:
        self._dispatcher, self._clock = dispatcher, clock
        self._losses = 0
        self._steps = attempts(self._attempt(), self._after_failure, clock)

    def __aiter__(self) -> Steps:
        return self._steps

    async def aclose(self) -> None:
        """Stop the call, unless this is the garbage collector closing the loop in mid-wait.

        That happens to the workflows that a worker drops as it shuts down.
        """
        if not self._steps.ag_running:  # type: ignore[attr-defined]
            await self._steps.aclose()

    def _after_failure(self, error: ProviderError) -> Retry | None:
        """The provider's own failures are retried by the agent's client alone."""
        if not isinstance(error, WorkerLost):
            return None
        self._losses += 1
        return Retry(self._attempt, 0.0) if self._losses < MAX_TRIES else None

    async def _attempt(self) -> Steps:
        while True:
            self._dispatcher.attempts_key = key = workflow.uuid4().hex
            job = self._dispatcher.start("model", Task(attempts_key=key), tries=1)
            resume_at = None
            async with aclosing(self._retries(job, key)) as steps:
                async for step in steps:
                    resume_at = None
                    if isinstance(step, events.RetryScheduled):
                        resume_at = self._clock.now() + step.attempt.wait_seconds
                    yield step
            if job.result:
                for usage in self._usage(job.result.used):
                    yield usage
                yield self._response(job.checked())
                return
            if resume_at is None:
                raise WorkerLost(LOST) if job.done else ProviderTimeout(LATE)
            # The worker was waiting between two attempts, so none was lost with it.
            await self._clock.sleep_until(resume_at)
            yield events.AttemptStarted()

    async def _retries(self, job: Job, key: str) -> Steps:
        """Follow one worker's attempts, until they end or the run's time does."""
        pieces = self._dispatcher.pieces
        try:
            while not job.done or key in pieces:
                if not await self._clock.until(lambda: job.done or key in pieces):
                    return
                for line in pieces.pop(key, b"").splitlines():
                    note = AttemptNote.model_validate_json(line)
                    for usage in self._usage(note.used):
                        yield usage
                    if note.failed:
                        attempt, fault = note.failed
                        yield events.RetryScheduled(attempt, cast(ProviderError, fault.error()))
                    else:
                        yield events.AttemptStarted()
        finally:
            self._dispatcher.attempts_key = None
            job.cancel()

    def _usage(self, used: AttemptUsage | None) -> Iterator[events.UsageReported]:
        if used:
            self.estimate = used.estimate
            yield events.UsageReported(used.provider, used.model, used.usage)

    def _response(self, result: StepResult) -> ModelResponse:
        self._dispatcher.findings = result.findings or Findings()
        self.estimate, self.offer = result.estimate, result.offer
        return cast(ModelResponse, result.response)


class ToolCall:
    """The loop's `ToolJob`.

    Args:
        job: The step that runs the call.
        call: The call.
        clock: The run's.
        timeout_at: If the loop gives up from then on, the step stays until the tool has really
            ended, so that the loop can tell whether another call would overlap it.
    """

    def __init__(
        self, job: Job, call: ToolCallPart, clock: WorkflowClock, timeout_at: float
    ) -> None:
        self._job, self._call, self._clock, self._timeout_at = job, call, clock, timeout_at
        self._began = clock.now()

    def cancel(self) -> bool:
        """Give up on the call. A worker may be starting it at this moment."""
        if self._clock.now() < self._timeout_at:
            self._job.cancel()
        self._job.given_up = True
        return False

    @property
    def done(self) -> bool:
        """A worker that gave up at the timeout has no result, and the loop's timer takes over."""
        job, result = self._job, self._job.result
        if job.given_up:
            return job.done or job.cancelled
        return job.done and (not result or bool(result.result or result.error or result.paused))

    def result(self) -> tuple[ToolResultPart | None, float]:
        """What the worker gave back, if it was not lost."""
        seconds = self._clock.now() - self._began
        if self._job.result is None:
            return ToolResultPart.failure(self._call, OUTCOME_UNKNOWN), seconds
        return self._job.checked().result or (None, seconds)
