"""The loop, written once for every way of running it.

It decides, and a `Runtime` acts: nothing here reads a clock, makes an id or does I/O. Read
`_conversation` and `_steps`, then `_turn`, `_review` and `_batch`. The names below are public for
authors of runtimes.
"""

from agentloop.loop._conversation import converse
from agentloop.loop._plan import LoopOptions, Plan, ToolTraits
from agentloop.loop._prompts import admitted
from agentloop.loop._request import RequestBuilder, offer_of, with_results_cut
from agentloop.loop._run import Run
from agentloop.loop._runtime import Cancelled, DrivenRuntime, Runtime, ToolJob
from agentloop.loop._spending import NO_PRICE, Ledger, SpendLimit, spending_of
from agentloop.loop._tally import Tally
from agentloop.loop._turn import COMPACTION_NOTE

__all__ = [
    "COMPACTION_NOTE",
    "NO_PRICE",
    "Cancelled",
    "DrivenRuntime",
    "Ledger",
    "LoopOptions",
    "Plan",
    "RequestBuilder",
    "Run",
    "Runtime",
    "SpendLimit",
    "Tally",
    "ToolJob",
    "ToolTraits",
    "admitted",
    "converse",
    "offer_of",
    "spending_of",
    "with_results_cut",
]
