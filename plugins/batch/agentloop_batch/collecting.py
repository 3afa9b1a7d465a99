"""Waits for batches to end, each on one thread, however many runs have an item in it."""

import logging
import math
import threading
import time
from collections.abc import Callable
from copy import copy
from itertools import takewhile

from agentloop.client import Call
from agentloop.errors import ProviderError, ProviderUnavailable
from agentloop_batch.api import CANCELLED, BatchApi, BatchStatus, Headers, Outcome, item_id
from agentloop_batch.tickets import Ticket

logger = logging.getLogger("agentloop.batch")

# How far a batch's time of creation may be from its tickets': an upload, and two clocks.
CLOCK_TOLERANCE_SECONDS = 3600.0
# A batch whose submission was under way when its process died may appear only later.
LOOKS_FOR_A_BATCH = 10
# Anthropic keeps results for 29 days, and OpenAI for 30.
RETENTION_SECONDS = 29 * 86_400.0
# Runs that are resumed one by one should not each download their batch's results.
MAX_KEPT_BATCHES = 32
# A key that is being replaced, or a gateway, can refuse one look and allow the next.
MAX_REFUSED_LOOKS = 3
# After a cancel, runs have only the last of their time left.
POLL_SECONDS_AFTER_CANCEL = 2.0


class _Search:
    """Gets the results of a ticket's batch, which it must first find if the ticket lacks its id."""

    def __init__(self, ticket: Ticket, report: Callable[[BatchStatus], None]) -> None:
        self._ticket, self._report = ticket, report
        self._batch_id = ticket.batch_id
        self._candidates: set[str] = set()
        self._ruled_out: set[str] = set()
        self._looks = 0
        self._cancelled = False

    def poll(self, api: BatchApi) -> dict[str, Outcome] | None:
        """The results, which are empty if there is no such batch, or None if it is too early."""
        if self._batch_id is None and self._looks < LOOKS_FOR_A_BATCH:
            self._look(api)
            self._looks += 1
        if self._batch_id:
            self._report(batch := api.status(self._batch_id))
            return api.results(batch) if batch.ended else None
        for batch_id in sorted(self._candidates - self._ruled_out):
            if results := self._examine(api, batch_id):
                return results
        is_absent = self._looks >= LOOKS_FOR_A_BATCH and self._candidates <= self._ruled_out
        return {} if is_absent else None

    def cancel(self, api: BatchApi) -> None:
        """Cancel the batch, once it is known. After a failure, the next call tries again."""
        if self._batch_id and not self._cancelled:
            try:
                api.cancel(self._batch_id)
                self._cancelled = True
            except ProviderError as error:
                logger.warning("Cancelling a batch failed with %s.", type(error).__name__)

    def _look(self, api: BatchApi) -> None:
        ticket = self._ticket
        earliest = ticket.sent_at - CLOCK_TOLERANCE_SECONDS
        for batch in takewhile(lambda each: each.created_at >= earliest, api.newest_first()):
            if batch.label == ticket.label:
                self._batch_id = batch.id
                return
            in_time = batch.created_at <= ticket.sent_at + CLOCK_TOLERANCE_SECONDS
            if batch.label is None and batch.size == ticket.size and in_time:
                self._candidates.add(batch.id)

    def _examine(self, api: BatchApi, batch_id: str) -> dict[str, Outcome] | None:
        """The results of a batch without a label, if it has ended and turns out to be ours."""
        try:
            if not (batch := api.status(batch_id)).ended:
                return None
            results = api.results(batch)
        except ProviderError as error:
            if error.status_code != 404:  # someone has deleted it
                raise
        else:
            if any(name.startswith(self._ticket.label) for name in results):
                self._report(batch)
                return results
        self._ruled_out.add(batch_id)
        return None


class _Watch:
    """One batch, and the calls that wait for it."""

    def __init__(self) -> None:
        self.calls: set[Call] = set()
        self.results: dict[str, Outcome] | None = None
        self.error: Exception | None = None
        self.collected = 0
        self.cancelled = threading.Event()


class Collector:
    """The batches that one process waits for."""

    def __init__(
        self,
        connect: Callable[[Headers], BatchApi],
        poll_seconds: float,
        on_progress: Callable[[BatchStatus], object] | None,
    ) -> None:
        self._connect, self._poll_seconds, self._on_progress = connect, poll_seconds, on_progress
        self._watches: dict[str, _Watch] = {}
        self._lock = threading.RLock()  # the garbage collector may end a run while we hold it

    async def collect(self, ticket: Ticket, headers: Headers, call: Call) -> Outcome | None:
        """What came of an item, or None if the provider has no such batch.

        When the call is due to give way, the batch is cancelled. Its end is awaited all the same,
        since only that tells whether the item was billed.

        Raises `TimeoutError` at the deadline, and any error that stops us from finding out.
        """
        watch = self._join(ticket, headers, call)
        cancel_at = call.give_way_at if ticket.cancellable else math.inf

        def is_over() -> bool:
            return watch.results is not None or watch.error is not None

        try:
            if cancel_at < call.deadline and not await call.waiter.until(is_over, cancel_at):
                watch.cancelled.set()
            if not await call.waiter.until(is_over, call.deadline):
                raise TimeoutError
        finally:
            with self._lock:
                watch.calls.discard(call)
        if watch.error:
            raise copy(watch.error)
        return self._take(watch, ticket)

    def look(self, ticket: Ticket, headers: Headers) -> Outcome | None:
        """What came of an item, or None if that is not known yet. It blocks for a single look."""
        watch = self._watches.get(ticket.label)
        if watch is None or watch.results is None:
            if _is_past_retention(ticket):
                return _missing()
            watch = _Watch()
            with self._connect(headers) as api:
                watch.results = _Search(ticket, self._report).poll(api)
            if watch.results is None:
                return None
            with self._lock:
                self._watches.setdefault(ticket.label, watch)
                self._forget_oldest()
        return self._take(watch, ticket) or _missing()

    def _take(self, watch: _Watch, ticket: Ticket) -> Outcome | None:
        with self._lock:
            watch.collected += 1
            if watch.collected >= ticket.size and self._watches.get(ticket.label) is watch:
                del self._watches[ticket.label]
        if not watch.results:
            return None if ticket.batch_id is None or _is_past_retention(ticket) else _missing()
        outcome = copy(watch.results.get(item_id(ticket.label, ticket.number), _missing()))
        if watch.cancelled.is_set() and isinstance(outcome, ProviderError):
            # A call that has more time than the one that cancelled can go in another batch.
            outcome.retryable |= str(outcome) == CANCELLED
        return outcome

    def _forget_oldest(self) -> None:
        ended = [label for label, each in self._watches.items() if each.results is not None]
        for label in ended[:-MAX_KEPT_BATCHES]:
            del self._watches[label]

    def _join(self, ticket: Ticket, headers: Headers, call: Call) -> _Watch:
        with self._lock:
            if (watch := self._watches.get(ticket.label)) is None:
                self._watches[ticket.label] = watch = _Watch()
                arguments, name = (watch, ticket, headers), "agentloop-batch"
                threading.Thread(target=self._serve, args=arguments, name=name, daemon=True).start()
            watch.calls.add(call)
        return watch

    def _serve(self, watch: _Watch, ticket: Ticket, headers: Headers) -> None:
        try:
            with self._connect(headers) as api:
                watch.results = self._wait(api, watch, ticket)
        except Exception as error:  # no run may be left waiting, whatever went wrong
            watch.error = error
        with self._lock:
            if watch.error and self._watches.get(ticket.label) is watch:
                del self._watches[ticket.label]
            self._forget_oldest()
            calls = list(watch.calls)
        for call in calls:
            call.waiter.wake()

    def _wait(self, api: BatchApi, watch: _Watch, ticket: Ticket) -> dict[str, Outcome] | None:
        """Poll until the batch has ended, or until no run waits for it."""
        search, refusals = _Search(ticket, self._report), 0
        while True:
            if is_cancelled := watch.cancelled.is_set():
                search.cancel(api)
            try:
                if (results := search.poll(api)) is not None:
                    return results
                refusals = 0
            except ProviderError as error:
                if error.status_code == 404 and _is_past_retention(ticket):
                    return {}
                refusals += not error.retryable
                if refusals >= MAX_REFUSED_LOOKS:
                    name = ticket.batch_id or ticket.label
                    error.args = (f"The batch {name} could not be read. {error}",)
                    raise
                logger.warning("Polling a batch failed with %s.", type(error).__name__)
            if is_cancelled:
                time.sleep(min(self._poll_seconds, POLL_SECONDS_AFTER_CANCEL))
            else:
                watch.cancelled.wait(self._poll_seconds)
            with self._lock:
                if not watch.calls:
                    del self._watches[ticket.label]
                    return None

    def _report(self, batch: BatchStatus) -> None:
        try:
            if self._on_progress:
                self._on_progress(batch)
        except Exception:
            logger.exception("on_progress failed.")


def _is_past_retention(ticket: Ticket) -> bool:
    return time.time() - ticket.sent_at > RETENTION_SECONDS


def _missing() -> ProviderError:
    return ProviderUnavailable("The batch ended without a result for this call.")
