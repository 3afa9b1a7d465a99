"""Starts `read_only` calls while the reply that makes them is still arriving.

Nothing is recorded for them. The batch adopts a call if the whole reply has that very call, and
the others are dropped.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic_core import from_json

from agentloop.events import ToolCallDelta
from agentloop.loop._plan import ToolTraits
from agentloop.loop._review import Judged, judge
from agentloop.loop._run import Run
from agentloop.loop._runtime import ToolJob
from agentloop.transcript import ToolCallPart

MAX_TRIES = 8


class EarlyCall(NamedTuple):
    """A call that the guards have judged, and its job if they let it start."""

    call: ToolCallPart
    judged: Judged
    job: ToolJob | None
    began: float


@dataclass
class _Arriving:
    tool_name: str = ""
    pieces: list[str] = field(default_factory=list)
    open_braces: int = 0
    tries: int = 0


class EarlyStarts:
    """The calls of one attempt at a reply."""

    def __init__(self, run: Run, tools: Mapping[str, ToolTraits], at_once: int) -> None:
        self._run, self._at_once = run, at_once
        self._tools = {name: tool for name, tool in tools.items() if _may_start_early(tool)}
        self._arriving: dict[int, _Arriving] = {}
        self.calls: dict[str, EarlyCall] = {}
        self.claimed: set[str] = set()

    async def follow(self, delta: ToolCallDelta) -> None:
        """Take the next piece of a call, and start the call if that makes it whole."""
        if not self._tools or delta.index >= self._at_once:
            return
        arriving = self._arriving.setdefault(delta.index, _Arriving())
        arriving.tool_name = delta.tool_name
        arriving.pieces.append(delta.text)
        # Only a hint, since a string may hold braces. It spares a parse for each piece.
        arriving.open_braces += delta.text.count("{") - delta.text.count("}")
        if arriving.open_braces > 0 or "}" not in delta.text or arriving.tries >= MAX_TRIES:
            return
        arriving.tries += 1
        so_far = [self._arriving.get(index) for index in range(delta.index + 1)]
        if delta.call_id.strip() and all(each and each.tool_name in self._tools for each in so_far):
            with suppress(Exception):  # the batch will find the fault again, and report it
                arguments = from_json("".join(arriving.pieces), allow_inf_nan=False)
                call = ToolCallPart(
                    id=delta.call_id, tool_name=delta.tool_name, arguments=arguments
                )
                await self._start(call)

    async def _start(self, call: ToolCallPart) -> None:
        run, runtime = self._run, self._run.runtime
        if run.lingering or not runtime.claim_call_id(call.id):
            return
        self.claimed.add(call.id)
        judged, job = await judge(run, call), None
        run.check_time()
        now = runtime.now()
        if judged.verdict is None:
            timeout_at = now + (self._tools[call.tool_name].timeout_seconds or math.inf)
            job = runtime.start_tool(judged.checked, min(timeout_at, runtime.deadline))
        self.calls[call.id] = EarlyCall(call, judged, job, now)

    def keep_only(self, calls: list[ToolCallPart]) -> None:
        """Drop each early call that is not among these."""
        self._arriving.clear()
        for early in list(self.calls.values()):
            if early.call not in calls:
                del self.calls[early.call.id]
                if early.job:
                    early.job.cancel()


def _may_start_early(tool: ToolTraits) -> bool:
    return tool.read_only and tool.parallel_safe and not (tool.needs_approval or tool.external)
