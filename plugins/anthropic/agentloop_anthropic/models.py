"""What a model accepts, as far as its name tells."""

import math
import re
from typing import NamedTuple

# A cloud wraps the name, as in "us.anthropic.claude-haiku-4-5-20251001-v1:0". A date is no version.
_NAME = re.compile(r"claude-([a-z]+)-(\d+)(?:[-.](\d{1,2})(?!\d))?")
_EFFORTS = ("low", "medium", "high", "max", "xhigh")


class StrictLimits(NamedTuple):
    """What the strict schemas of one request may hold, taken together."""

    tools: int = 20
    optional_properties: float = 24
    unions: float = 16


class Traits(NamedTuple):
    """The defaults suit a Claude whose name hides its version, such as a cloud deployment.

    Attributes:
        is_claude: False for another model behind a server that copies the API.
        adaptive: Whether it takes `thinking: {"type": "adaptive"}`.
        bound: Whether its thinking is valid only while all that precedes it stays the same.
        forcible: Whether it can be made to call a tool.
        searches_tools: Whether it has Anthropic's search for deferred tools.
    """

    is_claude: bool = True
    efforts: tuple[str, ...] = _EFFORTS
    adaptive: bool = False
    bound: bool = False
    forcible: bool = True
    searches_tools: bool = True
    strict_limits: StrictLimits = StrictLimits()


def traits_of(model: str, *, surely_claude: bool = False) -> Traits:
    """The traits of a model. One newer than those known is taken to be like the latest."""
    name = model.lower()
    if not (match := _NAME.search(name)):
        is_claude = surely_claude or "claude" in name
        return Traits() if is_claude else Traits(False, efforts=(), searches_tools=False)
    family, version = match[1], (int(match[2]), int(match[3] or 0))
    if version < (4, 6):
        efforts = _EFFORTS[:3] if (family, version) == ("opus", (4, 5)) else ()
        return Traits(efforts=efforts, searches_tools=version >= (4, 5))
    bound = version >= (5, 1)
    return Traits(
        efforts=_EFFORTS[:4] if version == (4, 6) else _EFFORTS,
        adaptive=True,
        bound=bound,
        forcible=not bound or (family, version) == ("haiku", (5, 5)),
        strict_limits=StrictLimits(256, math.inf, math.inf)
        if version >= (5, 6)
        else StrictLimits(),
    )
