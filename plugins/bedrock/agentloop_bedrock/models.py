"""What a model accepts, as far as its id tells. Converse has one format, but not one set of rules.

The defaults are what every family takes. Where a table is wrong, a refusal corrects it.
"""

import re
import sys
from typing import Any, Literal, NamedTuple

Reasoning = Literal["adaptive", "budget", "nova", "nested", "reasoning_effort", "reasoning_config"]

_CLAUDE = re.compile(r"claude-(?:([a-z]+)-)?(\d+)(?:[-.](\d{1,2})(?!\d))?")
_LEVELS = ("low", "medium", "high")
_ALL_LEVELS = (*_LEVELS, "xhigh", "max")


class Traits(NamedTuple):
    """One model's rules.

    Attributes:
        reasoning: How it is asked for one of the `efforts`.
        replays_unsigned: Whether it takes back reasoning that has no signature.
        forcible: Whether it can be made to call a tool.
        structured: Whether it has strict tools and a schema mode.
        cache_points: Whether it takes them. With "prompts", not in a turn of tool results.
        result_status: Whether a result can be flagged as an error.
        in_results: The kinds of file that a tool's result may hold.
        beside_results: The kinds of part that may share a turn with results.
        system_tools: Its name for each kind of hosted tool.
    """

    is_claude: bool = False
    max_tokens: int = sys.maxsize
    temperature: bool = True
    stop_sequences: bool = True
    reasoning: Reasoning | None = None
    efforts: tuple[str, ...] = ()
    replays_unsigned: bool = True
    forcible: bool = True
    structured: bool = False
    cache_points: Literal["anywhere", "prompts"] | None = None
    images: bool = True
    audio: bool = False
    video: bool = False
    result_status: bool = False
    in_results: tuple[str, ...] = ()
    beside_results: tuple[str, ...] = ()
    system_tools: tuple[tuple[str, str], ...] = ()


_GROUNDING = ("web_search", "nova_grounding")
_INTERPRETER = ("code_execution", "nova_code_interpreter")
HOSTED_KINDS = {name: kind for kind, name in (_GROUNDING, _INTERPRETER)}

# Each row whose pattern is found in the id applies, in this order.
_FAMILIES: dict[str, dict[str, Any]] = {
    r"amazon\.nova": {
        "cache_points": "prompts",
        "video": True,
        "result_status": True,
        "in_results": ("image",),
        "beside_results": ("text", "image", "document", "video"),
    },
    r"nova-(micro|lite|pro)": {"max_tokens": 10_000},
    r"nova-premier": {"system_tools": (_GROUNDING,)},
    r"nova-2": {
        "reasoning": "nova",
        "efforts": _LEVELS,
        "system_tools": (_GROUNDING, _INTERPRETER),
    },
    r"meta\.llama": {"max_tokens": 8192, "forcible": False, "in_results": ("image", "document")},
    r"pixtral": {"in_results": ("document",)},
    r"deepseek\.": {"replays_unsigned": False},
    r"deepseek\.v3|zai\.": {"reasoning": "reasoning_effort", "efforts": ("none", "high")},
    r"zai\.glm-5\.[3-9]": {"efforts": _ALL_LEVELS},
    r"qwen\.qwen3-(?!coder)": {"reasoning": "reasoning_config", "efforts": ("none", *_LEVELS)},
    r"openai\.gpt-oss": {"reasoning": "reasoning_effort", "efforts": _LEVELS},
    r"openai\.gpt-\d|xai\.": {
        "reasoning": "nested",
        "efforts": (*_LEVELS, "xhigh"),
        "temperature": False,
    },
    r"openai\.gpt-(5|6-(sol|luna))": {"efforts": ("none", *_LEVELS, "xhigh")},
    r"(qwen|zai|minimax|moonshot(ai)?)\.|gemma-3-(12|27)b|nemotron-nano"
    r"|magistral|ministral|mistral-large-3|voxtral": {"structured": True},
    r"(openai|xai|qwen|google|zai|moonshot(ai)?|minimax|nvidia)\.|deepseek\.v3\.2|palmyra-vision"
    r"|devstral|magistral|ministral|mistral-large-3|voxtral": {"stop_sequences": False},
    r"nova-micro|titan-text|deepseek\.(r1|v3)|gpt-oss|llama3-([13]-|8b|70b)|cohere\.command-r": {
        "images": False,
        "video": False,
    },
    r"voxtral|nova-2-(omni|pro)": {"audio": True},
}


def traits_of(model: str) -> Traits:
    """The traits of a model id, an inference profile's id, or an ARN that ends in either."""
    name = model.lower()
    if match := _CLAUDE.search(name):
        return _claude(match[1], (int(match[2]), int(match[3] or 0)))
    traits = Traits()
    for pattern, changes in _FAMILIES.items():
        if re.search(pattern, name):
            traits = traits._replace(**changes)
    return traits


def _claude(family: str | None, version: tuple[int, int]) -> Traits:
    """A version newer than those known is taken to be like the latest."""
    traits = Traits(
        is_claude=True,
        temperature=version < (4, 7),
        replays_unsigned=False,
        forcible=version < (5, 1) or (family, version) == ("haiku", (5, 5)),
        structured=version >= (4, 5) and (family, version) != ("fable", (5, 0)),
        result_status=True,
        in_results=("image", "document"),
        beside_results=("text", "image"),
    )
    if version < (3, 7):
        return traits._replace(max_tokens=8192 if version == (3, 5) else 4096)
    if version < (4, 6):
        levels = ("none", "minimal", *_ALL_LEVELS)
        return traits._replace(cache_points="anywhere", reasoning="budget", efforts=levels)
    efforts = (*_LEVELS, "max") if version == (4, 6) else _ALL_LEVELS
    return traits._replace(cache_points="anywhere", reasoning="adaptive", efforts=efforts)
