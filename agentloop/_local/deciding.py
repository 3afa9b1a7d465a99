"""Puts a question to the deciding hooks, each inside a scope of the run."""

from collections.abc import Callable
from contextvars import copy_context
from copy import deepcopy
from functools import partial
from inspect import isawaitable
from typing import Any, TypeVar

from agentloop._local.family import Family, LocalScope
from agentloop.hooks import Question
from agentloop.hooks._dispatch import Bound, Hooks
from agentloop.scope import CURRENT
from agentloop.transcript import Note
from agentloop.waiting import Waiter

Answer = TypeVar("Answer")


async def decide(
    question: Question[Answer], family: Family, hooks: Hooks, waiter: Waiter
) -> Answer:
    """The hooks' combined answer."""
    bound = hooks.bound.get(question.hook, ())
    return await question.ask([partial(_ask, each, family, hooks, waiter) for each in bound])


async def _ask(bound: Bound, family: Family, hooks: Hooks, waiter: Waiter, **facts: Any) -> Any:
    journal = family.journal
    before = journal.transcript.notes.copy() if "notes" in bound.implementation.wanted else {}
    notes = deepcopy(before)
    facts |= {"transcript": journal.transcript, "notes": notes}
    answer = await in_scope(partial(hooks.call, bound, facts), family, hooks, waiter)
    for key in sorted(before.keys() | notes.keys()):
        if notes.get(key) != before.get(key):
            journal.record(Note(key=key, value=notes.get(key)))
    return answer


async def in_scope(
    function: Callable[[], Any], family: Family, hooks: Hooks, waiter: Waiter
) -> Any:
    """Call a user's function, sync or async, so that any run that it starts is a sub-agent."""
    # In a copy of the context, so that no Ctrl-C can leave the scope set in the caller's.
    scope, context = LocalScope(family, hooks, None, family.deadline), copy_context()
    context.run(CURRENT.set, scope)
    try:
        if not isawaitable(answer := context.run(function)):
            return answer
        job = context.run(waiter.start_task, lambda: answer)
        return await waiter.finish(job, family.deadline)
    except BaseException:
        scope.abandon()
        raise
