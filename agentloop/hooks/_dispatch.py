"""Calls the hooks of one run."""

from collections.abc import Awaitable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import copy
from inspect import isawaitable
from typing import Any, NamedTuple

from agentloop.errors import logger
from agentloop.events import Event
from agentloop.hooks._questions import QUESTIONS
from agentloop.hooks._registry import WATCHERS, Implementation, Registry
from agentloop.provider import Usage
from agentloop.summary import ConversationContext
from agentloop.transcript import ToolCallPart

_INHERITED = {"estimate_cost", *(name for name, question in QUESTIONS.items() if question.guard)}


@contextmanager
def logged(name: str) -> Iterator[None]:
    """Log an exception from the hook `name`, and go on."""
    try:
        yield
    except Exception:
        logger.exception("The hook %s failed.", name)


class Bound(NamedTuple):
    """An implementation, with the `deps` and the `notebook` of the run that it was given to."""

    implementation: Implementation
    deps: object
    notebook: Any


class Hooks:
    """The hooks that are in force for one agent of a run.

    Args:
        context: The run's.
        notebook: Keeps the run's `notes`.
        sources: Each registry with its deps. An implementation that several have runs once.
        parent: The hooks of the run that this one is a sub-agent of. Its guards and prices apply.
    """

    def __init__(
        self,
        context: ConversationContext,
        notebook: object,
        sources: Sequence[tuple[Registry, object]],
        parent: "Hooks | None" = None,
    ) -> None:
        self._context = context
        self.bound: dict[str, list[Bound]] = {}
        for registry, deps in sources:
            for name, implementations in registry.items():
                self._add(name, [Bound(each, deps, notebook) for each in implementations])
        for name, inherited in parent.bound.items() if parent else ():
            if name in _INHERITED and inherited:
                self._add(name, inherited)

    def _add(self, name: str, more: list[Bound]) -> None:
        known = self.bound.setdefault(name, [])
        for new in more:
            same = (
                old.implementation == new.implementation and old.deps is new.deps for old in known
            )
            place = next((place for place, is_same in enumerate(same) if is_same), len(known))
            known[place : place + 1] = [new]
        known.sort(key=lambda each: each.implementation.runs_last)

    def for_runs_of(self, asking: Bound | None) -> "Hooks":
        """What covers a run that a hook starts, such as a model that judges a reply.

        Its prompts and replies are the hook's own business, and no hook may be asked about itself.
        """
        hooks = copy(self)
        hooks.bound = {
            name: [each for each in self.bound.get(name, ()) if each is not asking]
            for name in ("before_tool", "after_tool", "estimate_cost")
        }
        return hooks

    def call(self, bound: Bound, facts: Mapping[str, Any]) -> Any:
        """Call one implementation with the arguments that it asks for."""
        offered = {**facts, "context": self._context, "deps": bound.deps}
        function, wanted, _ = bound.implementation
        return function(**{name: offered[name] for name in wanted})

    def watch(self, event: Event) -> list[Awaitable[Any]]:
        """Call the watchers of an event. The caller runs what the async ones return."""
        name, unfinished = WATCHERS.get(type(event), ""), []
        for bound in self.bound.get(name, ()):
            with logged(name):
                if isawaitable(outcome := self.call(bound, vars(event))):
                    unfinished.append(outcome)
        return unfinished

    def estimate_cost(self, provider: str, model: str, usage: Usage) -> float | None:
        """The first estimate that a hook gives."""
        facts = {"provider": provider, "model": model, "usage": usage}
        for bound in self.bound.get("estimate_cost", ()):
            with logged("estimate_cost"):
                if (cost := self.call(bound, facts)) is not None:
                    if not cost >= 0:
                        raise ValueError(f"{cost} is not a cost")
                    return float(cost)
        return None

    def around_tool(self, call: ToolCallPart) -> AbstractContextManager[object]:
        """Enter each hook's context manager. None of them can change the call's outcome."""
        stack = ExitStack()
        for bound in self.bound.get("around_tool", ()):
            with logged("around_tool"):
                manager = self.call(bound, {"call": call})
                manager.__enter__()
                stack.callback(logged("around_tool")(manager.__exit__), None, None, None)
        return stack
