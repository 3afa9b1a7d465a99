"""Tools to try agentloop with. `agentloop run --tools` offers each public function here."""

_SHELVES = {"kettle": 739, "lamp": 38, "stool": 906}


def count_stock(item: str) -> str:
    """Look up how many of an item are in the warehouse.

    Args:
        item: The item's name, such as "lamp".
    """
    name = item.strip().lower().removesuffix("s")
    return f"{_SHELVES.get(name, 0)} {name}s are in stock."
