"""The hosted tool `acme`: how to ask for it, and how to read what it did."""

from agentloop import HostedTool
from agentloop.errors import ConfigurationError
from agentloop.provider import Declaration, HostedItem

KIND = "acme"

# Each text but those in `match` and `failed` is a dotted path into an item of the reply.
CALL = HostedItem(
    match={"type": f"{KIND}_call"},
    arguments={"query": "action.query"},
    output=("results.text",),
    sources="results",
    failed={"status": "failed"},
)


def hosted_tool(max_results: int = 3) -> HostedTool:
    """Let the model search on the provider's side."""
    if max_results < 1:
        raise ConfigurationError(f"max_results must be at least 1, not {max_results}.")
    on_responses = Declaration(tool={"type": KIND, "max_results": max_results}, items=(CALL,))
    return HostedTool(kind=KIND, declarations={"responses": on_responses})
