"""What a model takes, as far as its name tells. A name without a version is taken for a new one."""

import math
import re
from typing import NamedTuple

from agentloop.wire import Json

# Gemini 2.5 takes a number of tokens where later models take a level.
_BUDGETS = {"minimal": 512, "low": 1024, "medium": 8192, "high": 24_576}
_LEVELS = ("minimal", "low", "medium", "high", "xhigh")


class Traits(NamedTuple):
    """One model.

    Attributes:
        version: Such as 2.5. It is 0 for Gemma.
        draws: Whether it generates images.
        thinks: Whether it does so without being asked.
    """

    version: float
    is_pro: bool
    draws: bool
    thinks: bool

    def thinking(self, effort: str) -> Json | None:
        """The fields of `thinkingConfig` for an effort, or None if the model lacks it."""
        if self.version < 2.5 or (self.is_pro and effort in ("none", "minimal")):
            return None
        if effort == "none":
            return {"thinkingBudget": 0}
        if self.version < 3:
            return {"thinkingBudget": _BUDGETS[effort]} if effort in _BUDGETS else None
        return {"thinkingLevel": effort.upper()} if effort in _LEVELS else None


def traits_of(model: str) -> Traits:
    """Read a model's name."""
    numbered = re.search(r"gemini-(\d+(\.\d+)?)", model)
    version = float(numbered[1]) if numbered else 0 if "gemma" in model else math.inf
    draws = bool(re.search(r"-image|nano-banana", model))
    silent = draws or "-tts" in model or (version < 3 and "-lite" in model)
    return Traits(version, "-pro" in model, draws, version >= 2.5 and not silent)
