"""The option --ask. As a guard, it also covers sub-agents and the agents of handoffs."""

import fnmatch
from collections.abc import Iterable, Sequence
from typing import Any

from agentloop import Agent, Ask, hookimpl
from agentloop.errors import ConfigurationError
from agentloop.provider import ModelRequest
from agentloop.transcript import ToolCallPart
from agentloop_console import mcp
from agentloop_console.terminal import note, one_line


class AskFirst:
    """For an agent that the command has made, all of whose tools can be seen.

    A pattern that matches no tool is an error, unless an MCP server may yet add one. Until then,
    each tool that the pattern could have been meant for waits, as with `MCPServers`' own guards.
    """

    def __init__(self, patterns: Iterable[str], agent: Agent, servers: Sequence[Any]) -> None:
        self._patterns, self._servers = [pattern.strip() for pattern in patterns], servers
        self._fallbacks: dict[str, str] = {}
        tools = [*agent.plan.tools, *mcp.tool_names(servers)]
        for pattern in _unmatched(self._patterns, tools):
            if (fallback := mcp.fallback_pattern(pattern, servers)) is None:
                raise ConfigurationError(_no_match(pattern, tools))
            self._fallbacks[pattern] = fallback
            held = "every tool" if fallback == "*" else f"every tool named {fallback}"
            _warn(f"--ask {pattern} matches no tool yet. Until it does, {held} waits for approval.")

    @hookimpl
    def before_tool(self, call: ToolCallPart) -> Ask | None:
        """Pause a call that matches."""
        unmatched = _unmatched(self._fallbacks, mcp.tool_names(self._servers))
        self._fallbacks = {pattern: self._fallbacks[pattern] for pattern in unmatched}
        return _verdict(call, [*self._patterns, *self._fallbacks.values()])


class AskFirstInProgram:
    """For a program's agent. Only a request shows its tools, and not those of its sub-agents."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._patterns = [pattern.strip() for pattern in patterns]
        self._is_checked = False

    @hookimpl
    def on_request(self, request: ModelRequest) -> None:
        """Warn of each pattern that the first request has no tool for."""
        if not self._is_checked:
            self._is_checked, tools = True, [tool.name for tool in request.tools]
            for pattern in _unmatched(self._patterns, tools):
                _warn(_no_match(pattern, tools))

    @hookimpl
    def before_tool(self, call: ToolCallPart) -> Ask | None:
        """Pause a call that matches."""
        return _verdict(call, self._patterns)


def _verdict(call: ToolCallPart, patterns: Iterable[str]) -> Ask | None:
    return Ask() if any(fnmatch.fnmatch(call.tool_name, each) for each in patterns) else None


def _unmatched(patterns: Iterable[str], tools: Sequence[str]) -> list[str]:
    return [pattern for pattern in patterns if not fnmatch.filter(tools, pattern)]


def _no_match(pattern: str, tools: Sequence[str]) -> str:
    return f"--ask {pattern} matches no tool of the agent. They are: {', '.join(tools) or 'none'}."


def _warn(text: str) -> None:
    note(f"Warning: {one_line(text)}", fg="yellow")
