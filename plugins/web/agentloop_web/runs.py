"""The runs that this server carries out. Each has a task of its own, and belongs to no request."""

import asyncio
import logging
from collections.abc import AsyncIterator, Coroutine, Mapping
from contextlib import suppress
from itertools import count
from typing import Any

from pydantic_core import to_jsonable_python

from agentloop import Agent, events
from agentloop.decisions import Decision
from agentloop.errors import (
    AgentLoopError,
    ApprovalRequired,
    Blocked,
    ConversationBusy,
    RunCancelled,
    StoreError,
)
from agentloop.run_streams import AsyncRunStream
from agentloop.transcript import Message, StopReason, Transcript
from agentloop_web import steps, view
from agentloop_web.chats import UNFINISHED, Chat, with_inbox_read
from agentloop_web.state import PAUSED, STOPPED, UNAVAILABLE, ChatState, Draft, Progress

POLL_SECONDS = 0.2
HEARTBEAT_SECONDS = 15.0
MAX_FAILED_TRIES = 3

logger = logging.getLogger("agentloop.web")

_progress_numbers = count(1)


class ShuttingDown(AgentLoopError):
    """This server starts no more runs."""


class LiveRun:
    """Keeps a chat's state up to date with a run's events.

    Attributes:
        changed: Is set at the next change, and then replaced.
        accepted: Is done once the run has stored its first step, or with the error that came first.
    """

    def __init__(self, stream: AsyncRunStream[Any]) -> None:
        self.stream, self.state = stream, ChatState(stream.transcript, 0)
        self.changed = asyncio.Event()
        self.accepted: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def follow(self, event: events.Event) -> None:
        """Take in one event."""
        state = self.state
        is_sub_agents = isinstance(event, events.SubAgentEvent)
        event = steps.innermost(event)
        if isinstance(event, events.ToolStarted):
            state.starting_calls.add(event.call.id)
        if is_sub_agents and not isinstance(event, events.ToolProgress):
            if not isinstance(event, events.Delta):  # its replies are shown once stored
                self.announce()
            return
        if isinstance(event, events.Delta):
            if state.draft:
                state.draft.deltas.append(event)
            return self._wake()
        if isinstance(event, events.ToolProgress):
            self._keep_progress(event)
        elif not isinstance(event, events.ConversationStarted):
            # The run stores what it has recorded before each of these, and then waits for us.
            state.stored = len(state.transcript.messages)
            self._follow_attempts(event)
            self.accept()
        self.announce()

    def _follow_attempts(self, event: events.Event) -> None:
        state = self.state
        if isinstance(event, events.RequestPrepared):
            is_paused = state.transcript.messages[-1].stop_reason is StopReason.PAUSED
            if not (is_paused and state.draft):
                state.draft = Draft(state.stored - is_paused)
        elif isinstance(event, events.DeltasDiscarded) and state.draft:
            state.draft.discarded = True
            state.draft = Draft(state.draft.index)

    def _keep_progress(self, event: events.ToolProgress) -> None:
        try:
            data = to_jsonable_python(event.data)
            view.encode(data)
        except ValueError:
            logger.warning(
                "The progress of %s is not JSON, and is not shown.", event.call.tool_name
            )
        else:
            self.state.progress.append(Progress(next(_progress_numbers), event.call.id, data))

    def accept(self, error: BaseException | None = None) -> None:
        """Let the request that began the run go on."""
        if not self.accepted.done():
            self.accepted.set_exception(error) if error else self.accepted.set_result(None)

    def end(self, ending: str) -> None:
        """The run has stored all of its work, and nothing follows."""
        self.state.end(ending)
        self.accept()

    def announce(self) -> None:
        """Have every stream look at the whole state."""
        self.state.version += 1
        self._wake()

    def _wake(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()


class Runs:
    """Starts one agent's runs, lets streams watch any run, and hands its own over at shutdown."""

    def __init__(self, agent: Agent) -> None:
        self.agent, self._sub_agent_tools = agent, steps.sub_agent_tools(agent)
        self._live: dict[str, LiveRun] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self.is_closing = False

    async def start(
        self,
        chat: Chat,
        start: Message | Transcript,
        decisions: Mapping[str, Decision] | None = None,
        *,
        stopped: bool = False,
    ) -> Transcript:
        """Begin a run, and return its transcript once the prompt or the decisions are stored.

        A `stopped` one does nothing but record that the user has stopped the conversation.
        """
        if self.is_closing:
            raise ShuttingDown
        stream = self.agent.astream(
            start,
            conversation_id=chat.conversation_id,
            correlation_id=chat.user.owner,
            deps=chat.user.deps,
            decisions=decisions,
        )
        run = LiveRun(stream)
        self._spawn(self._run(chat.copy(), run, stopped))
        await run.accepted
        return stream.transcript

    async def resume(self, chat: Chat) -> None:
        """Go on with an unfinished chat, unless another server is quicker or a request is newer."""
        if self.is_closing:
            raise ShuttingDown
        if not chat.may_answer(chat.transcript):
            return
        start = Transcript()
        if chat.transcript.inbox and chat.transcript.waiting_calls():
            start = with_inbox_read(chat.transcript)
        with suppress(ConversationBusy):
            await self.start(chat, start)

    def resume_when_free(self, chat: Chat) -> None:
        """Resume a chat with an unread message once its run has left, even if the tab closes."""
        self._spawn(self._resume_when_free(chat.copy()))

    async def _resume_when_free(self, chat: Chat) -> None:
        with suppress(AgentLoopError):  # the message's own stream tries too, and reports a failure
            while not self.is_closing:
                await chat.refresh()
                if not (chat.is_under_way and chat.may_answer(chat.transcript)):
                    return
                if chat.status == UNFINISHED:
                    await self.resume(chat)
                elif _has_reply(chat.transcript, chat.last_prompt_id):
                    return
                await asyncio.sleep(POLL_SECONDS)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _run(self, chat: Chat, run: LiveRun, stopped: bool) -> None:
        id = chat.conversation_id
        try:
            await self._read_events(chat, run, stopped)
        except RunCancelled:
            run.end(STOPPED)
        except ApprovalRequired:
            if run.state.transcript.inbox:
                # A message came in just before the pause, and overrules the calls that wait.
                self.resume_when_free(chat)
                run.accept()
            else:
                run.end(PAUSED)
        except Exception as error:
            self._fail(id, run, error)
        finally:
            run.accept(ShuttingDown())
            if self._live.get(id) is run:
                del self._live[id]
            run.announce()

    async def _read_events(self, chat: Chat, run: LiveRun, stopped: bool) -> None:
        async with run.stream as stream:
            if stopped:
                stream.cancel()
            async for event in stream:
                self._live[chat.conversation_id] = run  # a run that is refused has no events
                run.follow(event)
                if self._should_leave(chat, event, stream.transcript):
                    return
        run.end(stream.result.summary.status)

    def _should_leave(self, chat: Chat, event: events.Event, transcript: Transcript) -> bool:
        """A sub-agent is left only at shutdown, since that may cost a model call."""
        if steps.is_between_steps(event, transcript):
            return self.is_closing or not chat.may_answer(transcript)
        return self.is_closing and steps.is_between_sub_agent_steps(
            event, transcript, self._sub_agent_tools
        )

    def _fail(self, id: str, run: LiveRun, error: Exception) -> None:
        has_begun = self._live.get(id) is run and not isinstance(error, StoreError)
        if not (has_begun or run.accepted.done()):
            return run.accept(error)
        if not isinstance(error, Blocked):
            logger.error("The run of the conversation %s failed.", id, exc_info=error)
        # After the store's failure only the store can tell. Another server may have the run.
        if run.stream.summary and not isinstance(error, StoreError):
            run.end(run.stream.summary.status)

    async def watch(self, chat: Chat) -> AsyncIterator[ChatState]:
        """The chat's state at each change, wherever the run is, and now and then in any case."""
        id, failures = chat.conversation_id, 0
        while failures < MAX_FAILED_TRIES:
            if (run := self._live.get(id)) and run.accepted.done():
                chat.switch_to(chat.revision)  # so that no stream keeps a transcript of its own
                async for state in self._watch_here(id, run):
                    yield state
            try:
                await chat.refresh()
                yield chat.state()
                if chat.status == UNFINISHED:
                    await self.resume(chat)
            except AgentLoopError as error:
                logger.warning("The conversation %s cannot be followed: %r", id, error)
                failures += 1
            if not (id in self._live and self._live[id].accepted.done()):
                await asyncio.sleep(POLL_SECONDS)
        yield ChatState(chat.transcript, 0, UNAVAILABLE)

    async def _watch_here(self, id: str, run: LiveRun) -> AsyncIterator[ChatState]:
        while run.state.ending or self._live.get(id) is run:
            changed = run.changed
            yield run.state
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    await changed.wait()

    async def shut_down(self, seconds: float) -> None:
        """Leave each run after the reply or the tools that it is at, or else after `seconds`."""
        self.is_closing = True
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=seconds)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


def _has_reply(transcript: Transcript, prompt_id: str | None) -> bool:
    index = view.index_of(transcript, prompt_id)
    return index is not None and index + 1 < len(transcript.messages)
