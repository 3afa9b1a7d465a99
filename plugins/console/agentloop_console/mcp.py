"""MCP servers at the terminal: their questions, their instructions, and signing in to them."""

from collections.abc import Iterable
from types import ModuleType
from typing import Any

from agentloop_console.failures import plugin_missing
from agentloop_console.terminal import is_interactive, note, one_line


def servers_of(path: str) -> Any:
    """The servers of a config. A person who is present answers them, and signs in when asked."""
    plugin = _plugin()
    if not is_interactive():
        return plugin.MCPServers(path)
    from agentloop_console.keyboard import read_line

    form = plugin.TextForm(lambda line: note(one_line(line), fg="yellow"), read_line)
    return plugin.MCPServers(path, on_question=form, sign_in=True)


def with_instructions(system: str | None, servers: Iterable[Any]) -> str | None:
    """The system prompt, followed by what the servers say about using them."""
    return "\n\n".join(filter(None, [system, *(each.instructions for each in servers)])) or None


def tool_names(servers: Iterable[Any]) -> list[str]:
    """The names of the servers' tools as they are now."""
    return [tool.name for each in servers for tool in each.tools]


def unavailable_text(servers: Iterable[Any]) -> str:
    """A sentence, with a space before it, for each optional server that is not open."""
    return "".join(
        f" The optional MCP server {name} is not open: {reason}"
        for each in servers
        for name, reason in each.unavailable.items()
    )


def fallback_pattern(pattern: str, servers: Iterable[Any]) -> str | None:
    """`MCPServers.fallback_pattern` over several configs. "SERVER_*" is preferred to "*"."""
    fallbacks = [each.fallback_pattern(pattern) for each in servers]
    return max(filter(None, fallbacks), key=len, default=None)


def sign_in(*, config: str, server: str) -> None:
    """The `sign-in` command."""
    _plugin().sign_in(config, server)
    note(f"Signed in to {one_line(server)}.")


def sign_out(*, config: str, server: str) -> None:
    """The `sign-out` command."""
    _plugin().sign_out(config, server)
    note(f"Signed out of {one_line(server)}.")


def _plugin() -> ModuleType:
    try:
        import agentloop_mcp
    except ModuleNotFoundError:
        raise plugin_missing("MCP", "mcp") from None
    return agentloop_mcp
