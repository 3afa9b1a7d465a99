"""The store of a run on a worker: the workflow itself.

Hooks and sub-agents record entries in the middle of a step. Each batch goes to the workflow as a
signal, and a query confirms it before anything else happens. So a sub-agent's call is stored as
started before it runs, and a worker that was taken for lost starts nothing more.
"""

import asyncio
import uuid
from collections.abc import Sequence
from functools import partial

from temporalio.common import RawValue
from temporalio.service import RPCError

from agentloop.errors import ConversationBusy
from agentloop.summary import ConversationContext, ConversationSummary
from agentloop.transcript import Entry, Transcript
from agentloop_temporal.records import Receipt, Report
from agentloop_temporal.transfer import ChunkedPayload, Handle, patiently, unpack


async def confirm(source: Handle, key: str) -> None:
    """Raise unless the workflow wants us to go on. It answers after our earlier signals."""
    query = partial(source.query, "confirmation", key, result_type=RawValue)
    if refusal := unpack(Receipt, await patiently(source, query)).error:
        raise refusal.error()


class Reporter:
    """A `Store` for one session, and its one `Claim`.

    Attributes:
        source: The execution to report to, or None while the workflow cannot take reports: before
            it has heard of the session, and after the run.
        is_lost: The session is out of step with the workflow, and must take no further step.
    """

    source: Handle | None = None
    is_lost = False

    def __init__(self, session: str) -> None:
        self._session, self._loop = session, asyncio.get_running_loop()
        self.transcript = Transcript()
        self._from_workflow: dict[int, Entry] = {}
        self._unsent: list[Entry] = []
        self._sending = asyncio.Lock()

    def claim(self, context: ConversationContext) -> "Reporter":
        """The workflow has given this session the run already."""
        return self

    def leave_out(self, entry: Entry) -> None:
        """Do not report this entry, which has come from the workflow."""
        self._from_workflow[id(entry)] = entry

    def append(self, entries: Sequence[Entry]) -> None:
        """Report the session's own entries. This is called on a thread, and blocks."""
        asyncio.run_coroutine_threadsafe(self.send(entries), self._loop).result()

    async def send(self, entries: Sequence[Entry] = ()) -> None:
        """Report these entries, after any that had to wait."""
        async with self._sending:
            own = [entry for entry in entries if id(entry) not in self._from_workflow]
            self._unsent += own
            try:
                if self._unsent and self.source:
                    await self._report(self.source)
            except BaseException:
                del self._unsent[len(self._unsent) - len(own) :]  # the caller keeps them
                raise
            for entry in entries:
                self._from_workflow.pop(id(entry), None)

    async def _report(self, source: Handle) -> None:
        if self.is_lost:
            raise ConversationBusy("This worker has lost the run.")
        payload = ChunkedPayload(Report(session=self._session, entries=tuple(self._unsent)))
        key = uuid.uuid4().hex
        try:
            await payload.post(source)
            await source.signal("report", args=[key, payload.payload])
            await confirm(source, key)
        except (ConversationBusy, RPCError, asyncio.CancelledError):
            # The report may have arrived. Only a new session, made from the journal, can tell.
            self.is_lost = True
            raise
        self._unsent.clear()

    def release(self, summary: ConversationSummary) -> None:
        """The workflow makes the summary."""
