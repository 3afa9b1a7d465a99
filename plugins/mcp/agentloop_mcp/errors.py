"""What can go wrong with a server."""

from agentloop.errors import AgentLoopError, ToolError


class ServerUnavailable(AgentLoopError):
    """An MCP server could not be started, reached or signed in to."""


class RequestFailed(ToolError):
    """A request to an open server failed. Its text holds no credential, so a model may see it."""
