"""The wordings in which servers of the Messages API refuse a choice that we made."""

import re
from enum import Enum

from agentloop.errors import BadRequestError, ProviderError
from agentloop.wire.refusals import Refusals
from agentloop_anthropic.hosted import Container

MAX_CONTAINERS = 4096
# For a server that refuses `max_tokens` without saying what it would take.
MODEST_MAX_TOKENS = 4096

_GRAMMAR = (
    r"grammar|too complex|structured.outputs?"
    r"|too many (optional parameters|parameters with union|strict)"
)


class Feature(Enum):
    """What a request can do without, and the refusals that blame it. The first goes first."""

    TOOL_SEARCH = r"tool_search|defer_loading|tool.reference"
    BINDING = r"thinking-binding|block_binding|invalid beta flag"
    THINKING = r"adaptive|thinking\.(type|display)|(^|: )thinking: "
    EFFORT = r"\beffort\b|output_config: "
    TEMPERATURE = r"temperature.{0,40}(deprecated|not (supported|permitted)|unsupported)"
    REQUEST_MARKER = r"(?<![\w.])cache_control"
    CACHING = r"cache_control|prompt caching"
    STRICT_TOOLS = rf"\bstrict\b|{_GRAMMAR}|tools\.\d+\.custom: "
    SCHEMA_MODE = rf"output_config(\.format|: )|output.format|{_GRAMMAR}"
    RICH_SCHEMAS = r"input_schema|json.?schema|function_declarations|function\.parameters|grammar"


# A turn's own wire form can be refused: after an edit, through a gateway that spreads requests
# over accounts or clouds, or by a server that does not take back all that it writes.
_REPLAY = (
    r"invalid .?(signature|data).? in|thinking\.signature|bound to a different conversation",
    r"thinking.{0,60}cannot be modified",
    r"encrypted_(content|index)|citation index|document index",
    r"without a corresponding .\w+_tool_result",
    r"container_id is required",
    r"messages\.\d+.{0,120}\bmcp_tool_(use|result|listing)",  # its server is no longer offered
    r"messages\.\d+\.content\.\d+\.(text|thinking|\w*tool_use)\.(?!cache_control)\S+ extra inputs",
    r"(input tag|unknown variant|unsupported content type:?) .?(\w*thinking|server_tool_use)",
)
_TOO_LARGE = r"too (large|big|high)|exceed|range|illegal|less than"


def guesses_at_max_tokens(error: ProviderError) -> tuple[int, ...]:
    """What to try if the refusal states no limit."""
    return (MODEST_MAX_TOKENS,) if re.search(_TOO_LARGE, str(error), re.I) else ()


class MessagesRefusals(Refusals):
    """Also remembers the latest code sandboxes that the server has lost."""

    def __init__(self) -> None:
        super().__init__(effort=Feature.EFFORT, replay="|".join(_REPLAY))
        self.lost_containers: tuple[str, ...] = ()
        self._suspect_containers: tuple[str, ...] = ()

    def learn_container(self, error: ProviderError, container: Container) -> bool:
        """Stop naming a sandbox that the server no longer has."""
        lost = isinstance(error, BadRequestError) and "container" in str(error).lower()
        if error.status_code == 500 and container.is_asleep():
            # One that cannot be restored gives a bare 500. So does a passing fault, but not twice.
            lost = container.id in self._suspect_containers
            self._suspect_containers = (*self._suspect_containers[-MAX_CONTAINERS:], container.id)
        if lost:
            self.lost_containers = (*self.lost_containers[-MAX_CONTAINERS:], container.id)
        return lost
