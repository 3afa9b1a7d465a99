"""The loop, written once for every way of running it.

It decides, and a `Runtime` acts: nothing here reads a clock, makes an id or does I/O. Read
`_conversation`, then `_turn` and `_batch`. The names below are public for authors of runtimes.
"""

from agentloop.loop._batch import MAX_PARALLEL_TOOLS
from agentloop.loop._conversation import converse
from agentloop.loop._plan import Plan
from agentloop.loop._run import Run
from agentloop.loop._runtime import Cancelled, Runtime, ToolJob
from agentloop.loop._spending import NO_PRICE, Ledger, SpendLimit
from agentloop.loop._tally import Tally
from agentloop.loop._turn import with_results_cut

__all__ = [
    "MAX_PARALLEL_TOOLS",
    "NO_PRICE",
    "Cancelled",
    "Ledger",
    "Plan",
    "Run",
    "Runtime",
    "SpendLimit",
    "Tally",
    "ToolJob",
    "converse",
    "with_results_cut",
]
