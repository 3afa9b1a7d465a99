"""The one retry layer, and the attempt log that it keeps."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import aclosing
from random import uniform

from agentloop.client import Call, Client, Steps, Wrapper
from agentloop.errors import ConfigurationError, ProviderError
from agentloop.events import (
    AttemptStarted,
    DeltasDiscarded,
    RetryScheduled,
    TextDelta,
    ThinkingDelta,
)
from agentloop.provider import AttemptRecord, LLMClient, ModelRequest, ModelResponse

MAX_RETRY_AFTER_SECONDS = 120.0
MAX_BACKOFF_SECONDS = 30.0

Policy = Callable[[ProviderError], tuple[Client, float] | None]
"""After a failure: the client to try next and the seconds to wait first, or None to give up."""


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
        began, failures, counted = time.monotonic(), 0, 0

        def policy(error: ProviderError) -> tuple[Client, float] | None:
            nonlocal failures, counted
            failures += 1
            counted += time.monotonic() - began >= error.patience_seconds
            wait = self._backoff(failures) if error.retry_after is None else error.retry_after
            if not error.retryable or counted >= self.max_attempts:
                return None
            return (self.clients[0], max(wait, 0.0)) if wait <= MAX_RETRY_AFTER_SECONDS else None

        return attempts(self.clients[0], request, call, policy)

    def _backoff(self, failures: int) -> float:
        wait = self.first_wait_seconds * 2.0 ** min(failures - 1, 32)
        return min(wait, MAX_BACKOFF_SECONDS) * uniform(0.75, 1.0)  # noqa: S311


async def attempts(
    client: Client,
    request: ModelRequest,
    call: Call,
    policy: Policy,
    earlier: Sequence[AttemptRecord] = (),
) -> Steps:
    """Try `client`, then whatever `policy` says, keeping one log that covers inner retries too.

    The log goes on from the `earlier` attempts, which another process made.
    """
    log = list(earlier)
    while True:
        shown = False
        try:
            async with aclosing(client.ask(request, call)) as steps:
                async for step in steps:
                    if isinstance(step, (TextDelta, ThinkingDelta)):
                        shown = True
                    elif isinstance(step, ModelResponse):
                        step = _with_log(step, log) if log else step
                    elif isinstance(step, RetryScheduled):
                        log.append(step.attempt.model_copy(update={"attempt": len(log) + 1}))
                        step, shown = RetryScheduled(log[-1], step.error), False
                    yield step
            return
        except ProviderError as error:
            plan = policy(error)
            if plan is None or time.monotonic() + plan[1] >= call.deadline:
                error.attempt_log = (*log, AttemptRecord.failure(len(log) + 1, error))
                raise
            client, wait = plan
            log.append(AttemptRecord.failure(len(log) + 1, error, wait))
            retry = RetryScheduled(log[-1], error)
        if shown:
            yield DeltasDiscarded()
        resume_at = time.monotonic() + wait
        yield retry
        await call.waiter.sleep(resume_at - time.monotonic())
        yield AttemptStarted()


def _with_log(response: ModelResponse, failed: list[AttemptRecord]) -> ModelResponse:
    number = len(failed) + 1
    last = AttemptRecord(attempt=number, ok=True, request_sent=True, request_id=response.request_id)
    waited = sum(record.wait_seconds for record in failed)
    return response.model_copy(
        update={"attempts": number, "retry_wait_seconds": waited, "attempt_log": (*failed, last)}
    )
