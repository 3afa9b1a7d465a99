"""Goes on with the stored conversations that an agent was in when its process stopped."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

from agentloop._local.runtime import LocalRuntime
from agentloop.errors import ConfigurationError, ConversationBusy
from agentloop.loop import Cancelled, Run, converse
from agentloop.record import Json
from agentloop.store import Claim, ConversationInfo, ListingStore, Store, was_stopped
from agentloop.summary import (
    ConversationContext,
    ConversationResult,
    ConversationStatus,
    ConversationSummary,
)
from agentloop.transcript import Transcript
from agentloop.waiting import Waiter

PAGE = 500

Recovered = dict[str, ConversationResult[Any] | Exception]
OptionsFor = Callable[[ConversationInfo], Mapping[str, Any] | Awaitable[Mapping[str, Any]]]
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
        waiter = self._new_waiter()
        for info in found:
            ids = {"correlation_id": info.correlation_id, "parent_id": info.parent_id}
            try:  # here, since it may use what belongs to the caller's thread
                given = options(info) if options else {}
                if isinstance(given, Awaitable):
                    given = await waiter.resolve(given)
                self._waiting.append({**ids, **given, "conversation_id": info.id})
            except Exception as error:
                self._outcomes[info.id] = error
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
                self._outcomes[options["conversation_id"]] = await self._resume(options)
            except ConversationBusy:  # another process is recovering it
                continue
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


class Unfinished:
    """The conversations that an agent left midway, and a `Store` for going on with just those.

    Another process may finish one after it was listed, and its user may cancel it there. Either
    leaves a summary, so a conversation that has gained one is not claimed.

    Attributes:
        found: Oldest first.
    """

    def __init__(self, store: Store | None, agent_name: str | None) -> None:
        if not isinstance(store, ListingStore):
            raise ConfigurationError(
                "To recover, an agent needs a store that can list conversations."
            )
        self._store = store
        self._runs = {info.id: len(store.summaries(info.id)) for info in _list(store, agent_name)}
        # Listed again, in case one ended before its summaries were counted.
        again = _list(store, agent_name) if self._runs else []
        self.found = [info for info in again if info.id in self._runs]

    def claim(self, context: ConversationContext) -> Claim:
        """Raise `ConversationBusy` unless the conversation is still as it was found."""
        self._check(context.conversation_id)  # first, since giving up a claim leaves a summary
        claim = self._store.claim(context)
        try:
            self._check(context.conversation_id)
        except Exception as error:
            ending: Json = {"status": ConversationStatus.ERROR, "error_type": type(error).__name__}
            claim.release(ConversationSummary(**vars(context), **ending))
            raise
        return claim

    def _check(self, conversation_id: str) -> None:
        if len(self._store.summaries(conversation_id)) != self._runs[conversation_id]:
            raise ConversationBusy(f"Another process has recovered {conversation_id!r}.")


def _list(store: ListingStore, agent_name: str | None) -> list[ConversationInfo]:
    """A sub-agent's conversation is left to its parent, and a cancel that was asked for stands."""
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
