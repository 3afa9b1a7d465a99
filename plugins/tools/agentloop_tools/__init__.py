"""Tools that the model's provider runs, and what they leave in a transcript."""

from agentloop_tools.findings import citations, hosted_calls, sources
from agentloop_tools.hosted import Location, code_execution, web_fetch, web_search

__all__ = [
    "Location",
    "citations",
    "code_execution",
    "hosted_calls",
    "sources",
    "web_fetch",
    "web_search",
]
