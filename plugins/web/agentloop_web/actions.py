"""What a request does to a chat. Each can be repeated, on any server, to no further effect."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from pydantic import BaseModel
from starlette.exceptions import HTTPException

from agentloop.errors import ConfigurationError, ConversationBusy, RunEnded, StoreError
from agentloop.transcript import Message, Transcript
from agentloop_web import view
from agentloop_web.chats import UNFINISHED, Chat, with_inbox_read
from agentloop_web.runs import MAX_FAILED_TRIES, Runs
from agentloop_web.scene import failure_of
from agentloop_web.submissions import Submission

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
    return await _until_free(chat, partial(_submit, runs, chat, submission))


async def stop(runs: Runs, chat: Chat) -> None:
    """Stop the chat's run, and wait for its end."""
    await chat.find()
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
        await chat.find()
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


async def _submit(runs: Runs, chat: Chat, submission: Submission) -> tuple[Transcript, int]:
    transcript, prompt, prompts = chat.transcript, submission.prompt, chat.prompts()
    known_before = len(transcript.messages)
    stored = next((each for each in prompts if prompt and each.id == prompt.id), None)
    if submission.answer_id and submission.answer_id not in map(view.answer_id, prompts):
        raise HTTPException(409, OUT_OF_DATE)
    if prompt and not stored:
        if transcript.has_message(prompt.id) or prompt.id in _Rewrites.of(transcript).dropped:
            raise HTTPException(409, OUT_OF_DATE)
        transcript = await _send(runs, chat, prompt)
    elif stored and submission.rewrite and not _is_repeated(chat, submission, stored):
        await _stop(runs, chat)
        branch = _branch(chat, submission, stored)
        chat.turn_to(chat.revision + 1)
        transcript = await runs.start(chat, branch)
    elif decisions := submission.decisions_for(transcript):
        if chat.status == "running":
            raise ConversationBusy
        transcript = await runs.start(chat, Transcript(), decisions)
    return transcript, known_before


async def _send(runs: Runs, chat: Chat, prompt: Message) -> Transcript:
    if chat.status != "running":
        return await runs.start(chat, _stamped(prompt, chat, chat.revision))
    prompt = _stamped(prompt, chat, chat.revision, steered=True)
    await chat.archive.steer(partial(chat.archive.store.send, chat.conversation_id, prompt))
    return chat.transcript


async def _stop(runs: Runs, chat: Chat) -> None:
    """Raises `ConversationBusy` until the run has ended."""
    if chat.status == UNFINISHED:
        await runs.start(chat, Transcript(), stopped=True)
    elif chat.status == "running":
        await chat.archive.steer(partial(chat.archive.store.cancel, chat.conversation_id))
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
    place = view.place_of(transcript, stored.id) or 0
    if submission.rewrite == "edit" and submission.prompt:
        branch = transcript.fork(transcript.messages[place - 1].id) if place else Transcript()
        edit = submission.fingerprint()
        branch.add_user_message(_stamped(submission.prompt, chat, revision, edit=edit))
    else:
        # After a failure this is the user's "try again", and the tools that ran must not run again.
        is_retry = failure_of(chat.status) and stored == chat.prompts()[-1]
        branch = transcript.fork(None if is_retry else stored.id)
        branch.messages[place] = _stamped(stored, chat, revision)
    # What a chat has spent stays spent, or a limit on it would end with each edit.
    branch.charges, branch.budget_start = transcript.charges, len(transcript.charges)
    rewrites = _Rewrites.of(transcript)
    rewrites.requests += [submission.fingerprint()] if submission.key else []
    rewrites.dropped += [m.id for m in transcript.messages[place + 1 :] if m.written_by_user]
    branch.notes[NOTE] = rewrites.model_dump()
    return branch
