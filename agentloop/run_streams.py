"""A run as a stream of events. A plain run is one that is read to its end unseen."""

from contextlib import suppress

from agentloop.errors import AgentLoopError
from agentloop.events import Event
from agentloop.loop import Run, converse
from agentloop.summary import ConversationResult, ConversationSummary, Output
from agentloop.transcript import Transcript
from agentloop.waiting import AsyncStream, Flow, Stream


class _RunFlow(Flow[Event, ConversationResult[Output]]):
    def __init__(self, run: Run) -> None:
        super().__init__(converse(run), lambda: run.result)
        self._run = run

    @property
    def transcript(self) -> Transcript:
        """The conversation so far. It can be continued even if the stream was left early."""
        return self._run.transcript

    @property
    def summary(self) -> ConversationSummary | None:
        """The summary, once the run has ended in any way."""
        return self._run.summary

    async def _leave(self) -> None:
        if not self._run.begun:  # a stream that was never read is still a run, and was cancelled
            with suppress(AgentLoopError):
                await anext(self._items)
        await super()._leave()


class RunStream(_RunFlow[Output], Stream[Event, ConversationResult[Output]]):
    """The events of a run."""


class AsyncRunStream(_RunFlow[Output], AsyncStream[Event, ConversationResult[Output]]):
    """The events of an async run."""
