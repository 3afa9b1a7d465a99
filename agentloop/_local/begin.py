"""Puts one run together: its context, its place in a tree of runs, and its runtime."""

import math
import time
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypedDict, cast

from agentloop._local.conversation import HookConversation, LocalConversation
from agentloop._local.family import Family, LocalScope, ParentLink
from agentloop._local.runtime import LocalRuntime, new_id
from agentloop._local.setup import Setup
from agentloop._local.watchers import Watchers
from agentloop.client import Call
from agentloop.decisions import Decision
from agentloop.errors import ConfigurationError, check_types
from agentloop.hooks import register
from agentloop.loop import Ledger, Run, SpendLimit, Tally
from agentloop.scope import CURRENT
from agentloop.store import Store
from agentloop.store._journal import Journal
from agentloop.store._writer import StoreWriter
from agentloop.summary import ConversationContext, SummaryOptions
from agentloop.tools import output_spec
from agentloop.transcript import Message, Prompt, Transcript
from agentloop.waiting import Waiter


class RunOptions(TypedDict, total=False):
    """The keywords that every run takes.

    Attributes:
        conversation_id: By default the transcript's, or else a random one. With a store, a known
            id continues that conversation.
        correlation_id: Yours, to group runs. A sub-agent gets its parent's.
        parent_id: Set for you in a run that a tool starts.
        deps: In place of the agent's.
        hooks: In addition to the agent's.
        decisions: For each waiting call's id: True, False, `Allow(arguments=)`, `Deny(reason)`,
            or an external tool's `Result(value)`.
    """

    conversation_id: str | None
    correlation_id: str | None
    parent_id: str | None
    deps: object
    hooks: Iterable[object]
    decisions: Mapping[str, Decision] | None


class RunSettings(NamedTuple):
    """The part of an agent that holds for a whole run, through any handoffs."""

    max_iterations: int
    deadline_seconds: float | None
    spend_limit: SpendLimit | None
    summary_options: SummaryOptions
    store: Store | None


def begin(
    setup: Setup,
    settings: RunSettings,
    start: Prompt | Transcript,
    waiter: Waiter,
    output_type: Any,
    options: RunOptions,
) -> tuple[Run, LocalRuntime]:
    """A run that is ready for `converse`. Whatever is wrong with the arguments is raised here."""
    _check(options)
    deps = options.get("deps")
    setup.check_deps(deps)
    registry = register(options["hooks"], setup.hooks) if options.get("hooks") else setup.hooks
    output = None if output_type is None else output_spec(output_type, deps)
    transcript, prompt, above = _starting_point(setup, start, waiter, options)
    conversation_id = options.get("conversation_id") or transcript.conversation_id
    decisions = {**(above.decisions() if above else {}), **(options.get("decisions") or {})}
    store = settings.store
    if decisions and store is not None and not conversation_id:
        raise ConfigurationError(
            "With a store, decisions need the conversation_id of the run that waits. "
            "Otherwise it would stay waiting, and could be approved again."
        )
    if above and above.scope.delegates and above.family.writers:
        store = None  # all of it is stored under its call

    now = time.monotonic()
    allowed, inherited = (
        settings.deadline_seconds or math.inf,
        above.deadline if above else math.inf,
    )
    seconds = max(min(allowed, inherited - now), 0.0)
    context = describe(setup, settings, options, conversation_id, seconds, above)
    call = Call(waiter, deadline=min(now + allowed, inherited))
    ledger = Ledger(transcript, settings.spend_limit, above.ledger if above else None)
    writer = None if store is None else StoreWriter(store, context)
    watchers = Watchers(waiter, setup.client, context.conversation_id)
    journal = Journal(transcript)
    call.conversation = LocalConversation.of_run(
        context.conversation_id, journal, ledger, writer, above
    )
    if prompt and above and not (above.scope.call or above.family.ended or conversation_id):
        call.conversation = HookConversation(call.conversation, above, setup.name, prompt)
    family = Family(context, call, journal, writer, ledger, watchers, decisions, above)
    runtime = LocalRuntime(family, setup, registry, deps)
    tally = Tally(now, settings.summary_options)
    state: dict[str, Any] = {"prompt": prompt, "output": output, "decisions": decisions}
    return Run(runtime, context, transcript, ledger, tally, **state), runtime


def _check(options: RunOptions) -> None:
    if unknown := options.keys() - RunOptions.__annotations__.keys():
        known = ", ".join(["output_type", *RunOptions.__annotations__])
        raise TypeError(f"A run takes {known}, but not {min(unknown)}. Is it the agent's?")
    check_types(
        conversation_id=(options.get("conversation_id"), str),
        correlation_id=(options.get("correlation_id"), str),
        parent_id=(options.get("parent_id"), str),
        decisions=(options.get("decisions"), Mapping),
    )


def _starting_point(
    setup: Setup, start: Prompt | Transcript, waiter: Waiter, options: RunOptions
) -> tuple[Transcript, Message | None, ParentLink | None]:
    scope = cast(LocalScope | None, CURRENT.get())
    above = ParentLink(scope, waiter) if scope else None
    if isinstance(start, Transcript):
        return above.join(start) if above else start, None, above
    prompt = Message.from_prompt(start)
    if above and above.scope.call and not options.get("conversation_id"):
        transcript = above.nest(setup.name, prompt)
        return transcript, None if transcript.messages else prompt, above
    transcript = Transcript()
    return above.join(transcript) if above else transcript, prompt, above


def describe(
    setup: Setup,
    settings: RunSettings,
    options: RunOptions,
    conversation_id: str | None,
    seconds: float,
    above: ParentLink | None,
) -> ConversationContext:
    """The context of a run that has `seconds` to run."""
    parent = above.family.context if above else None
    return ConversationContext(
        conversation_id=conversation_id or new_id(),
        correlation_id=options.get("correlation_id") or (parent.correlation_id if parent else None),
        parent_id=options.get("parent_id") or (parent.conversation_id if parent else None),
        agent_name=setup.name,
        provider=setup.client.name,
        model=setup.client.model,
        iteration_limit=settings.max_iterations,
        deadline_seconds=None if seconds == math.inf else seconds,
    )
