"""Puts a question to the deciding hooks, each inside a scope of the run."""

from collections.abc import Callable
from contextvars import copy_context
from copy import deepcopy
from functools import partial
from inspect import isawaitable
from threading import RLock
from typing import Any, TypeVar

from pydantic import ValidationError

from agentloop._local.family import Family, LocalScope
from agentloop.errors import ConfigurationError
from agentloop.hooks import Question
from agentloop.hooks._dispatch import Bound, Hooks
from agentloop.record import Json
from agentloop.scope import CURRENT
from agentloop.store._journal import Journal
from agentloop.transcript import Note
from agentloop.waiting import Waiter

Answer = TypeVar("Answer")


class Notebook:
    """A run's `notes`, as one dict that all its hooks share, also in tools and sub-agents."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self.lock = journal, RLock()
        self._notes: Json = {}
        self._recorded: Json = {}

    def notes(self) -> Json:
        """The dict, with whatever has reached the transcript's notes in another way."""
        current = self._journal.transcript.notes.copy()
        for key in self._differing(current):
            if key in current:
                self._notes[key] = deepcopy(current[key])
            else:
                self._notes.pop(key, None)
        self._recorded = current
        return self._notes

    def record_changes(self) -> None:
        with self.lock:
            for key in self._differing(self._notes):
                try:
                    note = Note(key=key, value=deepcopy(self._notes.get(key)))
                except ValidationError:
                    raise ConfigurationError(f"A hook's note {key!r} is not JSON.") from None
                self._journal.record(note)
                self._recorded[key] = note.value

    def _differing(self, notes: Json) -> list[str]:
        keys = dict.fromkeys([*self._recorded, *notes])
        return [key for key in keys if notes.get(key) != self._recorded.get(key)]


async def decide(
    question: Question[Answer], family: Family, hooks: Hooks, waiter: Waiter
) -> Answer:
    """The hooks' combined answer."""
    bound = hooks.bound.get(question.hook, ())
    return await question.ask([partial(_ask, each, family, hooks, waiter) for each in bound])


async def _ask(bound: Bound, family: Family, hooks: Hooks, waiter: Waiter, **facts: Any) -> Any:
    facts["transcript"] = family.journal.transcript
    if "notes" not in bound.implementation.wanted:
        return await in_scope(partial(hooks.call, bound, facts), family, hooks, waiter, bound)
    notebook: Notebook = bound.notebook

    def call_with_notes() -> Any:
        with notebook.lock:
            return hooks.call(bound, facts | {"notes": notebook.notes()})

    answer = await in_scope(call_with_notes, family, hooks, waiter, bound)
    notebook.record_changes()
    return answer


async def in_scope(
    function: Callable[[], Any],
    family: Family,
    hooks: Hooks,
    waiter: Waiter,
    asking: Bound | None = None,
) -> Any:
    """Call a user's function, sync or async, so that any run that it starts is a sub-agent."""
    # In a copy of the context, so that no Ctrl-C can leave the scope set in the caller's.
    scope, context = LocalScope(family, hooks, None, family.deadline, asking=asking), copy_context()
    context.run(CURRENT.set, scope)
    try:
        if not isawaitable(answer := context.run(function)):
            return answer
        job = context.run(waiter.start_task, lambda: answer)
        return await waiter.finish(job, family.deadline)
    except BaseException:
        scope.abandon()
        raise
