"""Registers hooks with pluggy, which checks them, and calls them.

pluggy's own call is not used: there one exception skips the other hooks, a later "allow" beats a
"deny", and a coroutine counts as true.
"""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from copy import deepcopy
from inspect import isawaitable, signature
from typing import Any

import pluggy

from agentloop import discovery, events
from agentloop.decisions import Allow, Ask, Deny, Verdict
from agentloop.errors import ConfigurationError, ProviderError, logger
from agentloop.hooks._specs import HookSpecs
from agentloop.provider import ModelRequest, Usage
from agentloop.summary import ConversationContext
from agentloop.transcript import ToolCallPart

Implementation = Callable[[Mapping[str, Any]], Any]
Registry = Mapping[str, list[Implementation]]
Decide = Callable[[Callable[[], Any]], Awaitable[Any]]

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
    events.StallDetected: "on_stall",
    events.BudgetWarned: "on_budget_warning",
    events.ConversationEnded: "on_conversation_end",
}

_NOTHING = nullcontext()


def register(hooks: Iterable[object], base: Registry | None = None) -> Registry:
    """Check hook objects, load those given by name, and list their implementations after `base`."""
    if isinstance(hooks, str) or not isinstance(hooks, Iterable):
        raise ConfigurationError("hooks must be a list of hook objects or names.")
    registry = {name: list(found) for name, found in (base or {}).items()}
    for hook in hooks:
        plugin = discovery.load("hooks", hook) if isinstance(hook, str) else hook
        if isinstance(hook, str) and callable(plugin):
            plugin = plugin()
        for name, implementation in _implementations(plugin):
            registry.setdefault(name, []).append(implementation)
    return registry


def _implementations(plugin: object) -> list[tuple[str, Implementation]]:
    label = getattr(plugin, "__name__", type(plugin).__name__)
    if isinstance(plugin, type):
        raise ConfigurationError(f"The hook {label} is a class: pass an instance, {label}().")
    manager = pluggy.PluginManager("agentloop")
    manager.add_hookspecs(HookSpecs)
    known = list(vars(manager.hook))
    try:
        manager.register(plugin, label)
        manager.check_pending()
    except pluggy.PluginValidationError as error:
        forms = [f"{n}({', '.join(getattr(manager.hook, n).spec.argnames)})" for n in known]
        raise ConfigurationError("\n  ".join([f"{error}\nThe hooks are:", *forms])) from None
    marked = [(n, impl) for n in known for impl in getattr(manager.hook, n).get_hookimpls()]
    for name in dir(plugin):
        looks_like_hook = name in known or name.startswith("on_")
        if looks_like_hook and callable(getattr(plugin, name)):
            if manager.parse_hookimpl_opts(plugin, name) is None:
                raise ConfigurationError(f"{label}.{name} would never run: mark it @hookimpl.")
    if not marked:
        raise ConfigurationError(f"The hook {label} has no method marked @hookimpl.")
    if any(i.wrapper or i.hookwrapper or i.tryfirst or i.trylast for _, i in marked):
        raise ConfigurationError(f"{label}: hooks run in the order given, and cannot be wrappers.")
    return [
        (name, _by_name(impl.function, getattr(manager.hook, name).spec.argnames))
        for name, impl in marked
    ]


def _by_name(function: Callable[..., Any], offered: tuple[str, ...]) -> Implementation:
    parameters = signature(function).parameters
    for name, parameter in parameters.items():  # pluggy checks only the positional ones
        if parameter.kind is parameter.KEYWORD_ONLY and name not in offered:
            if parameter.default is parameter.empty:
                raise ConfigurationError(f"{function.__name__} can ask for {offered}, not {name}.")
    wanted = [name for name in parameters if name in offered]
    return lambda facts: function(**{name: facts[name] for name in wanted})


@contextmanager
def logged(name: str) -> Iterator[None]:
    """Log an exception from the hook `name`, and go on."""
    try:
        yield
    except Exception:
        logger.exception("The hook %s failed.", name)


class Hooks:
    """One run's hooks. `decide` calls a deciding hook, and waits for its answer."""

    def __init__(self, registry: Registry, context: ConversationContext) -> None:
        self.registry, self._context = registry, context

    def watch(self, event: events.Event) -> list[Awaitable[Any]]:
        """Call the watchers of an event. The caller runs what the async ones return."""
        name = WATCHERS.get(type(event), "")
        if name not in self.registry:
            return []
        facts, unfinished = {**vars(event), "context": self._context}, []
        for implementation in self.registry[name]:
            try:
                if (outcome := implementation(facts)) is not None and isawaitable(outcome):
                    unfinished.append(outcome)
            except Exception:
                logger.exception("The hook %s failed.", name)
        return unfinished

    async def _ask(self, decide: Decide, implementation: Implementation, **facts: object) -> Any:
        return await decide(lambda: implementation({**facts, "context": self._context}))

    async def prepare_request(self, request: ModelRequest, decide: Decide) -> ModelRequest:
        """Pass the request through each hook in turn."""
        # A hook that sets a header in place must not set it for the agent's other runs.
        own = {name: deepcopy(getattr(request, name)) for name in ("extra_body", "extra_headers")}
        request = request.model_copy(update=own)
        for implementation in self.registry.get("prepare_request", ()):
            changed = await self._ask(decide, implementation, request=request)
            if not isinstance(changed, ModelRequest | None):
                raise ConfigurationError(
                    f"prepare_request must return a ModelRequest or None: got {type(changed)}."
                )
            request = changed or request
        return request

    async def before_tool(self, call: ToolCallPart, decide: Decide) -> Verdict | None:
        """The strictest verdict, or None if nobody objects."""
        verdicts: list[object] = []
        for implementation in self.registry.get("before_tool", ()):
            verdicts.append(Deny("the check of this call failed."))
            with logged("before_tool"):
                verdict = await self._ask(decide, implementation, call=call)
                if not isinstance(verdict, Allow | Ask | Deny | None):
                    raise TypeError(f"expected Allow(), Ask(), Deny() or None, not {type(verdict)}")
                verdicts[-1] = verdict
        return next((v for kind in (Deny, Ask) for v in verdicts if isinstance(v, kind)), None)

    async def recover(self, request: ModelRequest, error: ProviderError, decide: Decide) -> bool:
        """Whether some hook wants the failed call made again."""
        for implementation in self.registry.get("recover", ()):
            with logged("recover"):
                if await self._ask(decide, implementation, request=request, error=error) is True:
                    return True
        return False

    def estimate_cost(self, provider: str, model: str, usage: Usage) -> float | None:
        """The first estimate that a hook gives."""
        for implementation in self.registry.get("estimate_cost", ()):
            with logged("estimate_cost"):
                facts = {"provider": provider, "model": model, "usage": usage}
                if (cost := implementation({**facts, "context": self._context})) is not None:
                    if not cost >= 0:
                        raise ValueError(f"{cost} is not a cost")
                    return float(cost)
        return None

    def around_tool(self, call: ToolCallPart) -> AbstractContextManager[object]:
        """Enter each hook's context manager. None of them can change the call's outcome."""
        if "around_tool" not in self.registry:
            return _NOTHING
        stack = ExitStack()
        for implementation in self.registry["around_tool"]:
            with logged("around_tool"):
                manager = implementation({"call": call, "context": self._context})
                manager.__enter__()
                stack.callback(logged("around_tool")(manager.__exit__), None, None, None)
        return stack
