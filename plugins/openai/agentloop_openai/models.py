"""What a model's name says about the options that it takes."""

import re
from typing import Literal, NamedTuple

ToolsOnChat = Literal["yes", "without_reasoning", "no"]

# The first match counts. What the table misses is learned from a refusal.
_LACKS_EFFORTS = {
    r"gpt-6(\.\d+)?-astra|gpt-6\.\d+-sol|gpt-latest": ("none", "minimal"),
    r"gpt-5\.\d|gpt-[6-9]": ("minimal",),
    r"gpt-5(-|$)": ("none", "xhigh", "max"),
    r"o\d": ("none", "minimal", "xhigh", "max"),
    r"claude-(sonnet|opus|fable)-(latest|5[.-]6)|claude-fable": ("none",),
}
_TOOLS_ON_CHAT: dict[str, ToolsOnChat] = {
    r"gpt-6(\.\d+)?-astra|gpt-6\.\d+-sol": "no",
    r"gpt-6-(sol|luna)": "without_reasoning",
}
_MISTRAL = r"mistral|mixtral|magistral|ministral|devstral|codestral|pixtral"


class Model(NamedTuple):
    """One model's traits.

    Attributes:
        reasons: Whether it reasons, or None if its name does not tell.
        lacks_efforts: The values of `reasoning_effort` that it refuses.
        tools_on_chat: Whether OpenAI's Chat Completions lets it call tools.
        is_openais: Whether it is one of OpenAI's hosted models.
        cache_breakpoints: Whether it takes them, and `prompt_cache_options`.
        searches_tools: Whether it has the Responses API's search for deferred tools.
        is_hosted: Whether only its vendor's services run it.
        is_mistrals: Their templates check ids and the order of roles, whoever serves them.
    """

    reasons: bool | None
    lacks_efforts: tuple[str, ...]
    tools_on_chat: ToolsOnChat
    is_openais: bool
    cache_breakpoints: bool
    searches_tools: bool
    is_hosted: bool
    is_mistrals: bool


def model_named(name: str) -> Model:
    """The traits of a model, which a router may name as `vendor/model`."""
    bare = name.rpartition("/")[2].lower()
    reasons = True if re.match(r"(gpt-[5-9]|o\d)(?!.*-chat)", name) else None
    lacks = (efforts for form, efforts in _LACKS_EFFORTS.items() if re.match(form, bare))
    tools = (rule for form, rule in _TOOLS_ON_CHAT.items() if re.match(form, name))
    return Model(
        reasons=False if re.match(r"(ft:)?gpt-[34]", name) else reasons,
        lacks_efforts=next(lacks, ()),
        tools_on_chat=next(tools, "yes"),
        is_openais=bool(re.match(r"(ft:)?(gpt-\d|o\d)", name)),
        cache_breakpoints=bool(re.match(r"gpt-(5\.[6-9]|[6-9])", name)),
        searches_tools=bool(re.match(r"gpt-(?!5\.4-nano)(5\.[4-9]|[6-9])", name)),
        is_hosted=bool(re.match(r"gpt-\d|o\d|claude|gemini|grok", bare)),
        is_mistrals=bool(re.search(_MISTRAL, name.lower())),
    )
