"""Tools that the model's provider runs, and what they leave in a transcript."""

from agentloop_tools.declared import file_search, image_generation, remote_mcp
from agentloop_tools.findings import citations, hosted_calls, sources
from agentloop_tools.hosted import Location, code_execution, web_fetch, web_search

__all__ = [
    "Location",
    "citations",
    "code_execution",
    "file_search",
    "hosted_calls",
    "image_generation",
    "remote_mcp",
    "sources",
    "web_fetch",
    "web_search",
]
