"""Finds the methods that pluggy's marker names as hooks, and checks their names and arguments.

pluggy's own call is not used: there one exception skips the other hooks, a later "allow" beats a
"deny", and a coroutine counts as true.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from inspect import signature
from typing import Any, NamedTuple

import pluggy

from agentloop import discovery, events
from agentloop.errors import ConfigurationError
from agentloop.hooks._questions import QUESTIONS
from agentloop.hooks._specs import HookSpecs


class Implementation(NamedTuple):
    """One method of a hook object, and the names of the arguments that it asks for."""

    function: Callable[..., Any]
    wanted: tuple[str, ...]
    runs_last: bool


Registry = Mapping[str, list[Implementation]]
"""The implementations of each hook, in the order given."""

WATCHERS: dict[type, str] = {
    events.ConversationStarted: "on_conversation_start",
    events.RequestPrepared: "on_request",
    events.TextDelta: "on_text_delta",
    events.DeltasDiscarded: "on_deltas_discarded",
    events.RetryScheduled: "on_retry",
    events.ResponseReceived: "on_response",
    events.ModelFailed: "on_model_error",
    events.ToolStarted: "on_tool_start",
    events.ToolFinished: "on_tool_end",
    events.ToolProgress: "on_tool_progress",
    events.HandedOff: "on_handoff",
    events.Compacted: "on_compaction",
    events.MessageRead: "on_message",
    events.StallDetected: "on_stall",
    events.BudgetWarned: "on_budget_warning",
    events.ConversationEnded: "on_conversation_end",
}


_OWN_ARGUMENTS = {
    name: tuple(signature(spec).parameters)[1:]
    for name, spec in vars(HookSpecs).items()
    if not name.startswith("_")
}


class _Registered(dict[str, list[Implementation]]):
    """Hooks that have been checked."""


def register(hooks: Iterable[object], base: Registry | None = None) -> Registry:
    """Check hook objects, load those given by name, and list their implementations after `base`."""
    if isinstance(hooks, _Registered) and base is None:  # another agent's
        return hooks
    if isinstance(hooks, str) or not isinstance(hooks, Iterable):
        raise ConfigurationError("hooks must be a list of hook objects or names.")
    registry = _Registered({name: list(found) for name, found in (base or {}).items()})
    for hook in hooks:
        plugin = _installed(hook) if isinstance(hook, str) else hook
        if isinstance(hook, str) and callable(plugin):
            plugin = plugin()
        for name, implementation in _implementations(plugin):
            registry.setdefault(name, []).append(implementation)
    return registry


@cache
def _installed(name: str) -> object:
    """Scanning the entry points takes milliseconds, and a run may name a hook."""
    return discovery.load("hooks", name)


def _implementations(plugin: object) -> list[tuple[str, Implementation]]:
    label = getattr(plugin, "__name__", type(plugin).__name__)
    if isinstance(plugin, type):
        raise ConfigurationError(f"The hook {label} is a class: pass an instance, {label}().")
    manager, found = pluggy.PluginManager("agentloop"), []
    for attribute in dir(plugin):
        if (options := manager.parse_hookimpl_opts(plugin, attribute)) is None:
            looks_like_hook = attribute in _OWN_ARGUMENTS or attribute.startswith("on_")
            if looks_like_hook and callable(getattr(plugin, attribute)):
                raise ConfigurationError(f"{label}.{attribute} would never run: mark it @hookimpl.")
            continue
        if any(options.get(option) for option in ("wrapper", "hookwrapper", "tryfirst")):
            raise ConfigurationError(
                f"{label}: hooks run in the order given, and cannot be wrappers."
            )
        name, function = options.get("specname") or attribute, getattr(plugin, attribute)
        if name in _OWN_ARGUMENTS:
            wanted = _wanted(f"{label}.{attribute}", name, function)
            found.append((name, Implementation(function, wanted, bool(options.get("trylast")))))
        elif not options.get("optionalhook"):
            raise _misspelt(f"{label} has the unknown hook {name!r}.")
    if not found:
        raise ConfigurationError(f"The hook {label} has no method marked @hookimpl.")
    return found


def _wanted(label: str, hook: str, function: Callable[..., Any]) -> tuple[str, ...]:
    shared = ("deps", "transcript", "notes") if hook in QUESTIONS else ("deps",)
    offered, parameters = _OWN_ARGUMENTS[hook] + shared, signature(function).parameters
    for name, parameter in parameters.items():
        variable = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if name not in offered and parameter.default is parameter.empty and not variable:
            raise _misspelt(f"{label} can ask for {', '.join(offered)}, but not {name}.")
    return tuple(name for name in parameters if name in offered)


def _misspelt(problem: str) -> ConfigurationError:
    forms = [f"{name}({', '.join(arguments)})" for name, arguments in _OWN_ARGUMENTS.items()]
    return ConfigurationError("\n  ".join([f"{problem}\nThe hooks are:", *forms]))
