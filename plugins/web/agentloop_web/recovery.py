"""Finds the chats that a server left unfinished, and resumes them though nobody is connected."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from datetime import datetime

from agentloop.store import ConversationInfo
from agentloop_web.chats import UNFINISHED, Chat, ChatStore, User
from agentloop_web.runs import Runs, logger

# However large the store grows, searching it takes at most one part in this many of the time.
REST_PER_SEARCH = 20

Found = tuple[ConversationInfo, str]
"""An unfinished conversation, and the id of its chat."""


class Recovery:
    """One server's search.

    Args:
        deps_for: Gives an owner's `deps`. Without it, a run that had any waits for its owner.
    """

    def __init__(
        self, store: ChatStore, runs: Runs, deps_for: Callable[[str], Awaitable[object]] | None
    ) -> None:
        self._store, self._runs, self._deps_for = store, runs, deps_for
        self._passed_over: dict[str, datetime] = {}
        self._times_found: dict[str, int] = {}

    async def repeat(self, seconds: float | None) -> None:
        """Search until cancelled. With None, only wait for that."""
        if seconds is None:
            return await asyncio.Future()
        while True:
            began, found = time.monotonic(), []
            try:
                found = await self._store.read(self._search)
            except Exception:
                logger.exception("The search for unfinished chats failed.")
            # Capped, so that a wait for a database that was down does not put recovery off.
            rest = min(REST_PER_SEARCH * (time.monotonic() - began), 12 * seconds)
            for info, chat_id in self._due(found):
                await self._resume(info, chat_id)
            await asyncio.sleep(max(seconds, rest))

    def _search(self) -> list[Found]:
        store, found, passed_over = self._store, [], {}
        for status in ("interrupted", "cancelled"):
            for info, chat_id in store.chats_with(status):
                is_known = self._passed_over.get(info.id) == info.updated_at
                if is_known or store.status_of(info) != UNFINISHED:
                    passed_over[info.id] = info.updated_at
                else:
                    found.append((info, chat_id))
        self._passed_over = passed_over
        return found

    def _due(self, found: list[Found]) -> list[Found]:
        """A chat that stays unfinished is tried in the 1st, 2nd, 4th, 8th... search that finds it.

        Its agent or its owner may be gone for good, and each try logs and stores its failure.
        """
        times = {info.id: self._times_found.get(info.id, 0) + 1 for info, _ in found}
        self._times_found = times
        return [(info, chat_id) for info, chat_id in found if times[info.id].bit_count() == 1]

    async def _resume(self, info: ConversationInfo, chat_id: str) -> None:
        id, owner = info.id, info.correlation_id or ""
        try:
            deps = await self._deps_for(owner) if self._deps_for else None
            chat = Chat(self._store, User(owner, deps), chat_id)
            await chat.load_newest()
            had_deps = any(prompt.metadata.get("has_deps") for prompt in chat.prompts())
            if chat.conversation_id != id or (had_deps and not self._deps_for):
                self._passed_over[id] = info.updated_at
            elif chat.status == UNFINISHED:
                await self._runs.resume(chat)
        except Exception:
            logger.exception("The conversation %s could not be resumed.", id)
