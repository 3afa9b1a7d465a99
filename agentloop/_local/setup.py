"""What an agent brings to its runs, and the plan that this comes to in each turn."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, Protocol, runtime_checkable

from agentloop.client import Client
from agentloop.errors import ConfigurationError, logger
from agentloop.hooks import Registry
from agentloop.loop import LoopOptions, Plan
from agentloop.provider import HostedTool, ModelRequest
from agentloop.record import well_formed
from agentloop.tools import AnyTool, by_name, search_tool

System = str | Callable[[Any], str | Awaitable[str | None] | None]


@runtime_checkable
class ToolSource(Protocol):
    """Stands in an agent's tools for a list of them that can change."""

    def current_tools(self) -> Iterable[Callable[..., Any]]:
        """The tools as they are now. This is asked in each turn, and must not block."""


class Setup:
    """The part of an agent that goes with it into a handoff.

    Attributes:
        own_tools: The fixed tools as they were given. `tools` adds any tool that searches them.
        template: The request, with all the fixed tools and without messages.
        plan: With those tools, before `enabled` and a `system` function are applied.
    """

    def __init__(
        self,
        *,
        name: str | None,
        client: Client,
        tools: list[Any],
        template: ModelRequest,
        system: System | None,
        deps: object,
        hooks: Registry,
        options: LoopOptions,
    ) -> None:
        self.name, self.client, self.system, self.deps = name, client, system, deps
        self.hooks, self.options = hooks, options
        self.sources: list[ToolSource] = [each for each in tools if hasattr(each, "current_tools")]
        hosted = [each for each in tools if isinstance(each, HostedTool)]
        self.own_tools = by_name(
            each for each in tools if not (isinstance(each, HostedTool) or each in self.sources)
        )
        self.tools = _with_search(self.own_tools)
        changes = {
            "system": well_formed(system) if isinstance(system, str) else None,
            "tools": tuple(each.schema for each in self.tools.values()),
            "hosted_tools": tuple(hosted),
        }
        self.plan = Plan(self.tools, template.model_copy(update=changes), options)
        self._has_switches = any(each.enabled for each in self.tools.values())
        self._taking_deps = [each for each in self.tools.values() if each.deps_parameter]
        self.team = self._find_team()
        client.check(self.plan.template)

    def check_deps(self, deps: object) -> None:
        """Raise `ConfigurationError` if some tool cannot take these."""
        for tool in self._taking_deps:
            tool.check_deps(deps)

    def tools_for(self, deps: object) -> tuple[dict[str, AnyTool], frozenset[str]]:
        """The tools that are on now, and the names of those that are off."""
        if not (self.sources or self._has_switches):
            return self.tools, frozenset()
        listed = [tool for source in self.sources for tool in source.current_tools()]
        tools = by_name([*self.own_tools.values(), *listed])
        on = {name: tool for name, tool in tools.items() if _is_on(tool, deps)}
        return _with_search(on), frozenset(tools.keys() - on.keys())

    def _find_team(self) -> dict[str | None, "Setup"]:
        """Each agent that handoffs lead to. A further one of a name stands for the nearer one."""
        team: dict[str | None, Setup] = {self.name: self}
        level, is_first = list(self._handoffs()), True
        while level:
            found: dict[str | None, Setup] = {}
            for other in level:
                is_twin = found.get(other.name, other) is not other
                if is_twin or (is_first and other.name == self.name):
                    raise ConfigurationError(
                        f"Handoffs lead to two agents named {other.name!r}. Give each its own name."
                    )
                if other.name not in team:
                    found[other.name] = other
            team |= found
            level, is_first = [far for near in found.values() for far in near._handoffs()], False
        del team[self.name]
        return team

    def _handoffs(self) -> Iterator["Setup"]:
        return (tool.hands_to for tool in self.tools.values() if tool.hands_to)

    def member(self, name: str | None) -> "Setup":
        """The agent of this name in our team, or this one."""
        if name is None or name == self.name:
            return self
        if name not in self.team:
            raise ConfigurationError(
                f"The conversation was handed to {name!r}, and no handoff of this agent leads "
                "there. Go on with the agent that began it."
            )
        return self.team[name]


def _with_search(tools: dict[str, AnyTool]) -> dict[str, AnyTool]:
    if any(tool.defer for tool in tools.values()):
        return by_name([*tools.values(), search_tool])
    return tools


def _is_on(tool: AnyTool, deps: object) -> bool:
    try:
        return tool.enabled is None or bool(tool.enabled(deps))
    except Exception:
        logger.exception("enabled of the tool %s failed, so the tool is off.", tool.name)
        return False
