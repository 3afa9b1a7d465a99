"""The one loop that repeats a model call, and the attempt log that it keeps."""

import time
from collections.abc import Callable
from contextlib import aclosing
from random import uniform
from typing import NamedTuple, Protocol

from agentloop.client import Call, Steps, Wrapper
from agentloop.errors import ConfigurationError, ProviderError, ProviderTimeout
from agentloop.events import AttemptStarted, RetryScheduled
from agentloop.provider import AttemptRecord, LLMClient, ModelRequest, ModelResponse

__all__ = ["Clock", "Policy", "Retry", "Retrying", "attempts"]

MAX_RETRY_AFTER_SECONDS = 120.0
MAX_BACKOFF_SECONDS = 30.0


class Retry(NamedTuple):
    """The attempt to begin next, and the wait before it."""

    attempt: Callable[[], Steps]
    wait_seconds: float


Policy = Callable[[ProviderError], Retry | None]
"""Says what follows a failure, or gives None to let it stand."""


class Clock(Protocol):
    """How `attempts` tells the time and waits. A `Call` is one."""

    @property
    def give_way_at(self) -> float:
        """No retry begins after this time."""

    def now(self) -> float:
        """The time, in seconds."""

    async def sleep_until(self, moment: float) -> None:
        """Wait."""


class Retrying(Wrapper):
    """Repeats a call that failed in a way that can pass. `build_client` adds this for you.

    The wait doubles from `first_wait_seconds`, with jitter, unless the provider names one.
    """

    def __init__(
        self, client: LLMClient, max_attempts: int = 3, first_wait_seconds: float = 1.0
    ) -> None:
        if max_attempts < 1:
            raise ConfigurationError("max_attempts must be at least 1.")
        super().__init__(client)
        self.max_attempts, self.first_wait_seconds = max_attempts, first_wait_seconds

    def exchange(self, request: ModelRequest, call: Call) -> Steps:
        """Make attempts until one succeeds, or no other is worth making."""
        began = attempt_began = time.monotonic()
        failures = counted = 0

        def attempt() -> Steps:
            nonlocal attempt_began
            attempt_began, is_last = time.monotonic(), counted + 1 >= self.max_attempts
            return self.clients[0].ask(request, call if is_last else call.leaving_time())

        def policy(error: ProviderError) -> Retry | None:
            nonlocal failures, counted
            failures += 1
            if time.monotonic() - began >= error.patience_seconds:
                counted += 1
            if not error.retryable or counted >= self.max_attempts:
                return None
            if error.retry_after is not None:
                wait = error.retry_after
            elif isinstance(error, ProviderTimeout) and error.status_code is None:
                # The silence was a wait already.
                wait = self._backoff(failures) - (time.monotonic() - attempt_began)
            else:
                wait = self._backoff(failures)
            return Retry(attempt, max(wait, 0.0)) if wait <= MAX_RETRY_AFTER_SECONDS else None

        return attempts(attempt(), policy, call)

    def _backoff(self, failures: int) -> float:
        wait = self.first_wait_seconds * 2.0 ** min(failures - 1, 32)
        return min(wait, MAX_BACKOFF_SECONDS) * uniform(0.75, 1.0)  # noqa: S311


async def attempts(first: Steps, policy: Policy, clock: Clock) -> Steps:
    """Make an attempt, then those that `policy` asks for, in one log that covers inner retries.

    A reply with the stop reason `ERROR` is a failure too, and is passed on if nothing follows it.
    """
    log: list[AttemptRecord] = []
    attempt = first

    def plan(error: ProviderError) -> Retry | None:
        retry = None if error.outstanding else policy(error)
        return retry if retry and clock.now() + retry.wait_seconds < clock.give_way_at else None

    while True:
        retry = None
        try:
            async with aclosing(attempt) as steps:
                async for step in steps:
                    if isinstance(step, ModelResponse):
                        if (failure := step.failure()) and (retry := plan(failure)):
                            break
                        step = _with_log(step, log) if log else step
                    elif isinstance(step, RetryScheduled):
                        log.append(step.attempt.model_copy(update={"attempt": len(log) + 1}))
                        step = RetryScheduled(log[-1], step.error)
                    yield step
        except ProviderError as error:
            failure, retry = error, plan(error)
            if retry is None:
                error.attempt_log = (*log, AttemptRecord.failure(len(log) + 1, error))
                raise
        if retry is None or failure is None:
            return
        log.append(AttemptRecord.failure(len(log) + 1, failure, retry.wait_seconds))
        resume_at = clock.now() + retry.wait_seconds
        yield RetryScheduled(log[-1], failure)
        await clock.sleep_until(resume_at)
        yield AttemptStarted()
        attempt = retry.attempt()


def _with_log(response: ModelResponse, failed: list[AttemptRecord]) -> ModelResponse:
    number = len(failed) + 1
    last = AttemptRecord(attempt=number, ok=True, request_sent=True, request_id=response.request_id)
    waited = sum(record.wait_seconds for record in failed)
    return response.model_copy(
        update={"attempts": number, "retry_wait_seconds": waited, "attempt_log": (*failed, last)}
    )
