"""The loop, written once for every way of running it.

It decides, and a `Runtime` acts: nothing here reads a clock, makes an id or does I/O. Read
`conversation`, then `turn` and `batch`. The names below are public for authors of runtimes.
"""

from agentloop.loop.conversation import converse
from agentloop.loop.plan import Plan
from agentloop.loop.run import Run
from agentloop.loop.runtime import Cancelled, Runtime, ToolJob
from agentloop.loop.tally import Tally
from agentloop.loop.turn import with_results_cut

__all__ = [
    "Cancelled",
    "Plan",
    "Run",
    "Runtime",
    "Tally",
    "ToolJob",
    "converse",
    "with_results_cut",
]
