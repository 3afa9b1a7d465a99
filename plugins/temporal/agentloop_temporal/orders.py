"""Writes a client's orders. Temporal stores each one before any worker sees it, so a guard can keep
text out of the history only if it runs here."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from inspect import isawaitable
from typing import Any, TypeVar

from agentloop.decisions import Allow, Decision, Deny, Result, check_decisions
from agentloop.errors import ConfigurationError, TranscriptError
from agentloop.hooks import AfterTool, BeforePrompt, Question, register
from agentloop.loop import admitted
from agentloop.tools import result_of
from agentloop.transcript import (
    CallState,
    Entry,
    Message,
    Prompt,
    Queued,
    ToolStart,
    Transcript,
    missing_entries,
)
from agentloop_temporal.deps import DepsResolver
from agentloop_temporal.records import Order, StoredDecision
from agentloop_temporal.steps import VERSION

Answer = TypeVar("Answer")

_ONLY_IN_A_RUN = {"context", "transcript", "notes"}


class OrderWriter:
    """Makes orders, with their content as the client's guards leave it.

    Attributes:
        deps: Gives the `deps` that its methods take.
    """

    def __init__(self, guards: Iterable[object], deps: DepsResolver | None) -> None:
        self._guards, self.deps = register(guards), deps
        for hook in (BeforePrompt.hook, AfterTool.hook):
            for guard in self._guards.get(hook, ()):
                if lacking := _ONLY_IN_A_RUN.intersection(guard.wanted):
                    raise ConfigurationError(
                        f"A client's guard runs outside the run, so its {hook} cannot ask for "
                        f"{min(lacking)}."
                    )

    async def first(self, start: Prompt | Transcript, deps: object) -> Order:
        """The order that begins a conversation."""
        if not isinstance(start, Transcript):
            return await self.prompt(start, deps)
        start.check_invariants()
        if not (start.messages or start.inbox):
            raise TranscriptError("The transcript is empty.")
        given = start.working_copy()
        places, queued = given.take_in(), range(len(given.inbox))
        for messages, unguarded in (given.messages, places), (given.inbox, queued):
            for place in unguarded:
                messages[place] = admitted(await self._ask(BeforePrompt(messages[place]), deps))
        return _split(given, min(places, default=len(given.messages)))

    async def prompt(self, prompt: Prompt, deps: object) -> Order:
        """The order for a user's message. Raises `Blocked` if a guard denies it."""
        verdict = await self._ask(BeforePrompt(Message.from_prompt(prompt)), deps)
        return Order(version=VERSION, prompt=admitted(verdict))

    async def decisions(
        self, decisions: Mapping[str, Decision], transcript: Transcript, deps: object
    ) -> Order:
        """The order that goes on from `transcript`. Raises if a decision does not fit that."""
        check_decisions(decisions, transcript)
        calls = {call.id: call for call, _ in transcript.open_calls()}
        stored: dict[str, bool | StoredDecision] = {}
        for call_id, decision in decisions.items():
            if isinstance(decision, Result):
                result = result_of(calls[call_id], decision.value)
                result = result.model_copy(update={"is_error": decision.is_error})
                result = await self._ask(AfterTool(calls[call_id], result), deps)
                stored[call_id] = StoredDecision(result=result)
            elif isinstance(decision, Allow | Deny):
                stored[call_id] = StoredDecision(**vars(decision))
            else:
                stored[call_id] = decision
        return Order(version=VERSION, decisions=stored)

    async def _ask(self, question: Question[Answer], deps: object) -> Answer:
        guards = sorted(self._guards.get(question.hook, ()), key=lambda guard: guard.runs_last)
        return await question.ask(
            [partial(_call, guard.function, guard.wanted, deps=deps) for guard in guards]
        )


async def _call(function: Callable[..., Any], wanted: Iterable[str], /, **facts: object) -> Any:
    answer = function(**{name: facts[name] for name in wanted})
    return await answer if isawaitable(answer) else answer


def _split(transcript: Transcript, accepted: int) -> Order:
    """Set apart what must wait for the workers' guards: the messages from number `accepted` on,
    and what depends on them."""
    known: list[Entry] = []
    unguarded: list[Entry] = []
    for entry in missing_entries(Transcript(), transcript) or ():
        if isinstance(entry, Message):
            accepted -= 1
        waits = accepted < 0 and isinstance(entry, Message | ToolStart | CallState)
        (unguarded if waits or isinstance(entry, Queued) else known).append(entry)
    return Order(version=VERSION, entries=tuple(known), unguarded=tuple(unguarded))
