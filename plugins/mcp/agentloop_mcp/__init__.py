"""The tools, resources and prompts of MCP servers, for agentloop."""

from agentloop_mcp.errors import RequestFailed, ServerUnavailable
from agentloop_mcp.handle import ServerHandle
from agentloop_mcp.questions import Question, TextForm
from agentloop_mcp.servers import MCPServers, sign_in, sign_out

__all__ = [
    "MCPServers",
    "Question",
    "RequestFailed",
    "ServerHandle",
    "ServerUnavailable",
    "TextForm",
    "sign_in",
    "sign_out",
]
