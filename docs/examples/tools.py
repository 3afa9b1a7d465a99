"""Tools to try agentloop with. `agentloop run --tools` offers each public function here."""

from agentloop import ToolError

_SHELVES = {"kettle": 4172, "lamp": 38, "stool": 906}


def count_stock(item: str) -> str:
    """Look up how many of an item are in the warehouse.

    Args:
        item: The item's name, such as "lamp".
    """
    name = item.strip().lower().removesuffix("s")
    if name not in _SHELVES:
        raise ToolError(f"We do not stock that. We have: {', '.join(_SHELVES)}.")
    return f"{_SHELVES[name]} {name}s are in stock."
