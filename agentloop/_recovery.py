"""Goes on with the stored conversations that an agent was in when its process stopped."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from agentloop._local.runtime import LocalRuntime
from agentloop.errors import ConfigurationError, ConversationBusy
from agentloop.loop import Cancelled, Run, converse
from agentloop.store import ConversationInfo, ListingStore, Store, was_stopped
from agentloop.summary import ConversationResult
from agentloop.transcript import Transcript
from agentloop.waiting import Waiter

PAGE = 500

Recovered = dict[str, ConversationResult[Any] | Exception]
OptionsFor = Callable[[ConversationInfo], Mapping[str, Any]]
Begin = Callable[[Transcript, Waiter, Any, Any], tuple[Run, LocalRuntime]]


class Recovery:
    """One pass over some conversations.

    Args:
        begin: Makes one of the agent's runs.
        new_waiter: Decides whether the runs get threads or tasks.
    """

    def __init__(self, begin: Begin, new_waiter: Callable[[], Waiter]) -> None:
        self._begin, self._new_waiter = begin, new_waiter
        self._waiting: deque[dict[str, Any]] = deque()
        self._live: set[LocalRuntime] = set()
        self._outcomes: Recovered = {}
        self._is_stopped = False

    async def resume_all(
        self, found: list[ConversationInfo], options: OptionsFor | None, at_once: int
    ) -> Recovered:
        """Each conversation's result or error. If this is interrupted, so are the runs."""
        for info in found:
            ids = {"correlation_id": info.correlation_id, "parent_id": info.parent_id}
            try:  # here, since it may use what belongs to the caller's thread
                given = options(info) if options else {}
                self._waiting.append({**ids, **given, "conversation_id": info.id})
            except Exception as error:
                self._outcomes[info.id] = error
        waiter = self._new_waiter()
        start = waiter.start_thread if waiter.blocking else waiter.start_task
        jobs = []
        try:
            for _ in range(min(at_once, len(self._waiting))):
                jobs.append(start(self._work))
            for job in jobs:
                await waiter.finish(job)
        except BaseException:
            self._stop()
            await waiter.until(lambda: all(job.done for job in jobs))
            raise
        return {info.id: self._outcomes[info.id] for info in found if info.id in self._outcomes}

    async def _work(self) -> None:
        while not self._is_stopped:
            try:
                options = self._waiting.popleft()
            except IndexError:
                return
            try:
                with suppress(ConversationBusy):  # another process is recovering it
                    self._outcomes[options["conversation_id"]] = await self._resume(options)
            except Exception as error:  # one conversation's fault must not hold up the others
                self._outcomes[options["conversation_id"]] = error

    async def _resume(self, options: dict[str, Any]) -> ConversationResult[Any]:
        output_type = options.pop("output_type", None)
        run, runtime = self._begin(Transcript(), self._new_waiter(), output_type, options)
        self._live.add(runtime)
        try:
            if self._is_stopped:
                raise Cancelled
            return await converse(run)
        finally:
            self._live.remove(runtime)

    def _stop(self) -> None:
        self._is_stopped = True
        for runtime in self._live.copy():
            runtime.stop(Cancelled())


def unfinished(store: Store | None, agent_name: str | None) -> list[ConversationInfo]:
    """Oldest first. A sub-agent's is left to its parent, and a cancel that was asked for stands."""
    if not isinstance(store, ListingStore):
        raise ConfigurationError("To recover, an agent needs a store that can list conversations.")
    found = []
    for info in (*_with_status(store, "interrupted"), *_with_status(store, "cancelled")):
        if info.agent_name != agent_name or (info.parent_id and info.parent_id in store):
            continue
        if not was_stopped(store, info):
            found.append(info)
    return sorted(found, key=lambda info: info.number)


def _with_status(store: ListingStore, status: str) -> Iterator[ConversationInfo]:
    page = store.conversations(status=status, limit=PAGE)
    while page:
        yield from page
        page = store.conversations(status=status, limit=PAGE, before=page[-1])
