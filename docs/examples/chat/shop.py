"""The agent behind the chat page. Run `agentloop serve --agent shop:agent --static public`."""

import os

from agentloop import Agent, tool


def find_order(order_id: str) -> dict[str, object]:
    """Look an order up."""
    return {"item": "Teapot", "cents": 2400}


@tool(needs_approval=True)
def refund(order_id: str, cents: int) -> str:
    """Pay an order back."""
    return f"Refunded {cents} cents."


@tool(external=True)
def time_zone() -> str:
    """The customer's time zone."""
    raise NotImplementedError("The browser runs this tool.")


agent = Agent.from_env(
    os.environ, [find_order, refund, time_zone], name="shop", system="You help a shop's customers."
)
