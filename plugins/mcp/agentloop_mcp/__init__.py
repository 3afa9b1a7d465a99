"""The tools of MCP servers as ordinary agentloop tools."""

from agentloop_mcp.servers import MCPServers, ServerUnavailable

__all__ = ["MCPServers", "ServerUnavailable"]
