"""What a request does to a chat. Each can be repeated, on any server, to no further effect."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from pydantic import BaseModel
from starlette.exceptions import HTTPException

from agentloop import Deny
from agentloop.decisions import Decision
from agentloop.errors import ConfigurationError, ConversationBusy, RunEnded, StoreError
from agentloop.loop import admitted
from agentloop.transcript import Message, Transcript
from agentloop_web import view
from agentloop_web.chats import UNFINISHED, Chat, with_inbox_read
from agentloop_web.guarding import Guarded, guard
from agentloop_web.runs import MAX_FAILED_TRIES, Runs
from agentloop_web.state import failure_of
from agentloop_web.submissions import DECLINED, Submission

# Longer than a dead server's claim lasts by default.
BUSY_SECONDS = 45.0
FIRST_PAUSE_SECONDS = 0.01
LONGEST_PAUSE_SECONDS = 0.5

NOTE = "web"
OUT_OF_DATE = "The chat has changed since this page loaded it. Load its history again."

T = TypeVar("T")


class _Rewrites(BaseModel):
    """What a revision remembers of the earlier ones, to know a request that comes again.

    Attributes:
        requests: The fingerprints of the requests with a key that began a revision.
        dropped: The ids of the user's messages that were left behind.
    """

    requests: list[str] = []
    dropped: list[str | None] = []

    @classmethod
    def of(cls, transcript: Transcript) -> "_Rewrites":
        return cls.model_validate(transcript.notes.get(NOTE, {}))


async def submit(runs: Runs, chat: Chat, submission: Submission) -> tuple[Transcript, int]:
    """Act on a request. Returns the transcript, and how many of its messages came before that."""
    return await _until_free(chat, _Request(runs, chat, submission).attempt)


async def stop(runs: Runs, chat: Chat) -> None:
    """Stop the chat's run, and wait for its end."""
    await chat.load_newest()
    prompts = chat.prompts()

    async def stop_unless_overtaken() -> None:
        # The run may end between two tries, and the user's next message begin another.
        if chat.prompts() == prompts:
            await _stop(runs, chat)

    await _until_free(chat, stop_unless_overtaken)


async def _until_free(chat: Chat, action: Callable[[], Awaitable[T]]) -> T:
    """Other requests may change the chat at any moment, so each try begins by reading it."""
    give_up_at, pause, failures = time.monotonic() + BUSY_SECONDS, FIRST_PAUSE_SECONDS, 0
    while time.monotonic() < give_up_at:
        await chat.load_newest()
        try:
            return await action()
        except (ConversationBusy, RunEnded):
            pass
        except (ConfigurationError, StoreError):  # also how a run refuses what has been overtaken
            if (failures := failures + 1) == MAX_FAILED_TRIES:
                raise
        await asyncio.sleep(pause)
        pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
    raise HTTPException(409, "The chat is busy. Try again later.")


class _Request:
    """A submission, through all the tries that it takes."""

    def __init__(self, runs: Runs, chat: Chat, submission: Submission) -> None:
        self._runs, self._chat, self._submission = runs, chat, submission
        self._guarded_edit: Guarded | None = None

    async def attempt(self) -> tuple[Transcript, int]:
        chat, submission = self._chat, self._submission
        transcript, prompt, prompts = chat.transcript, submission.prompt, chat.prompts()
        known_before = len(transcript.messages)
        stored = next((each for each in prompts if prompt and each.id == prompt.id), None)
        if submission.answer_id and submission.answer_id not in map(view.answer_id, prompts):
            raise HTTPException(409, OUT_OF_DATE)
        if prompt and not stored:
            if transcript.has_message(prompt.id) or prompt.id in _Rewrites.of(transcript).dropped:
                raise HTTPException(409, OUT_OF_DATE)
            transcript = await self._send(prompt)
        elif stored and submission.rewrite and not _is_repeated(chat, submission, stored):
            transcript = await self._rewrite(stored)
        elif decisions := submission.decisions_for(transcript):
            transcript = await self._decide(decisions)
        return transcript, known_before

    async def _send(self, prompt: Message) -> Transcript:
        chat, submission = self._chat, self._submission
        chat.last_prompt_id = prompt.id
        queued = _stamped(prompt, chat, chat.revision, steered=True)
        decisions = submission.decisions_for(chat.transcript)
        decisions = {id: each for id, each in decisions.items() if id not in submission.cancelled}
        if decisions and not chat.transcript.inbox:
            # As a prompt the message would give the calls up. In the inbox it waits for them.
            return await self._decide(decisions, queued)
        if chat.status != "running":
            return await self._runs.start(chat, _stamped(prompt, chat, chat.revision))
        await chat.store.send(chat.conversation_id, queued)
        self._runs.resume_when_free(chat)
        return chat.transcript

    async def _decide(
        self, decisions: dict[str, Decision], then: Message | None = None
    ) -> Transcript:
        """A denial's reason is the user's own text. If a guard refuses it, the denial stands."""
        if self._chat.status == "running":
            raise ConversationBusy
        start = self._chat.transcript.working_copy()
        start.inbox = []  # the store has those messages, and the guards have seen them
        if then:
            start.inbox, start.budget_start = [then], len(start.charges)
        for call_id, decision in decisions.items():
            if isinstance(decision, Deny) and decision != DECLINED:
                reason = Message.from_prompt(decision.reason)
                verdict, entries = await guard(self._runs.agent, self._chat, start, reason)
                decisions[call_id] = DECLINED if isinstance(verdict, Deny) else Deny(verdict.text)
                for entry in entries:
                    start.apply(entry)
        return await self._runs.start(self._chat, start, decisions)

    async def _rewrite(self, stored: Message) -> Transcript:
        chat, submission = self._chat, self._submission
        if submission.rewrite == "edit" and chat.is_under_way and not self._guarded_edit:
            # Before the run is stopped, so that an edit which is refused changes nothing.
            history = _branch(chat, submission, stored)
            edit = history.messages.pop()
            self._guarded_edit = await guard(self._runs.agent, chat, history, edit)
            admitted(self._guarded_edit.verdict)
        await _stop(self._runs, chat)
        branch = _branch(chat, submission, stored)
        if self._guarded_edit:
            verdict, entries = self._guarded_edit
            branch.messages[-1] = _stamped(admitted(verdict), chat, chat.revision + 1)
            branch.accepted = len(branch.messages)  # so that the guards see it once
            for entry in entries:
                branch.apply(entry)
        chat.switch_to(chat.revision + 1)
        chat.last_prompt_id = stored.id
        return await self._runs.start(chat, branch)


async def _stop(runs: Runs, chat: Chat) -> None:
    """Raises `ConversationBusy` until the run has ended."""
    if chat.status == UNFINISHED:
        await runs.start(chat, Transcript(), stopped=True)
    elif chat.status == "running":
        await chat.store.cancel(chat.conversation_id)
    if chat.is_under_way:
        raise ConversationBusy


def _stamped(prompt: Message, chat: Chat, revision: int, **more: str | bool) -> Message:
    """`has_deps` tells a server that finds the run unfinished whether it needs the user's."""
    ours = {"revision": revision, "has_deps": chat.user.deps is not None}
    return prompt.model_copy(update={"metadata": prompt.metadata | ours | more})


def _is_repeated(chat: Chat, submission: Submission, stored: Message) -> bool:
    if submission.rewrite == "regenerate" and chat.is_under_way and stored == chat.prompts()[-1]:
        return True
    if submission.key:
        return submission.fingerprint() in _Rewrites.of(chat.transcript).requests
    return submission.rewrite == "edit" and stored.metadata.get("edit") == submission.fingerprint()


def _branch(chat: Chat, submission: Submission, stored: Message) -> Transcript:
    """The beginning of the next revision."""
    transcript, revision = with_inbox_read(chat.transcript), chat.revision + 1
    index = view.index_of(transcript, stored.id) or 0
    if submission.rewrite == "edit" and submission.prompt:
        branch = transcript.fork(transcript.messages[index - 1].id) if index else Transcript()
        edit = submission.fingerprint()
        branch.add_user_message(_stamped(submission.prompt, chat, revision, edit=edit))
    else:
        # After a failure this is the user's "try again", and the tools that ran must not run again.
        is_retry = failure_of(chat.status) and stored == chat.prompts()[-1]
        branch = transcript.fork(None if is_retry else stored.id)
        branch.messages[index] = _stamped(stored, chat, revision)
    # What a chat has spent stays spent, or a limit on it would end with each edit.
    branch.charges, branch.budget_start = transcript.charges, len(transcript.charges)
    # Some model servers reuse call ids, and a late decision must not fit a call of this revision.
    branch.reserve_call_ids(transcript.call_ids())
    rewrites = _Rewrites.of(transcript)
    rewrites.requests += [submission.fingerprint()] if submission.key else []
    rewrites.dropped += [m.id for m in transcript.messages[index + 1 :] if m.written_by_user]
    branch.notes[NOTE] = rewrites.model_dump()
    return branch
