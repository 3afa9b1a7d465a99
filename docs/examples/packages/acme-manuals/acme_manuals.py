"""The hosted tool `manual_search`. The command calls its entry point with no arguments."""

from agentloop import HostedTool
from agentloop.errors import ConfigurationError


def manual_search(max_results: int = 3) -> HostedTool:
    """Let the model search Acme's product manuals."""
    if not 1 <= max_results <= 20:
        raise ConfigurationError(f"max_results must be from 1 to 20, not {max_results}.")
    return HostedTool(kind="manual_search", options={"max_results": max_results})
