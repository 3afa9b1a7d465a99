"""Where the servers of OpenAI's APIs differ, as data."""

import math
from collections.abc import Mapping, Set
from types import MappingProxyType
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit

from agentloop.wire.media import COMMON_IMAGES, PDF, MediaRules
from agentloop.wire.schemas import (
    PLAINEST,
    UNPORTABLE_REGEX,
    AllKeywordsBut,
    SchemaRules,
    StrictRules,
)

_RASTER_IMAGES = (*COMMON_IMAGES, "image/bmp", "image/tiff", "image/heic", "image/avif")


class Quirks(NamedTuple):
    """What one server takes. The defaults suit a server about which nothing is known.

    A codec starts from these, and changes them as refusals teach it more.

    Attributes:
        strict: The rules of its strict mode, if it has one.
        output: How to ask for a typed result. A "grammar" binds every reply and may not be shown
            to the model, so the schema goes in the prompt too, and only there beside tools.
        documents: How it takes a PDF: in a "file" part, as data or also by URL; in a
            "document_url" or "image_url" part; or not at all.
        tool_choice: Whether it obeys `tool_choice`.
        stream_options: Whether it must be asked for a stream's usage.
        user_after_tool: Whether a user message may follow a tool's result or another of its kind.
        foreign_turn: Fields that it demands on each turn of the assistant, for those without them.
        foreign_call: Fields that it demands on each call that another model made.
        may_cut_prompt: Whether to check each reply's usage for a prompt that was cut short. None
            checks only the replies that Ollama signs.
        media: Its limits on images and documents.
        schemas: What it takes in any schema.
        openai_features: Whether it has OpenAI's cache fields, and its rules for each model.
        call_id: A regular expression for the ids that it takes, if not the API's usual ones.
        system_role: Whether it takes a system message.
        blank_result: What stands for a result that has no text.
        always_stream: Whether it must be asked for a stream.
        max_tokens: The largest `max_tokens` that it takes.
        no_limit_from: A `max_tokens` of this size or more is left out, as its own limit is lower.
        tools_need_no_effort: Whether it takes tools only with the effort "none".
        refused: Fields of a request that it refuses, and efforts, as "reasoning_effort=none".
        refused_in_history: Fields that it refuses within messages.
    """

    max_tokens_field: str = "max_tokens"
    strict: StrictRules | None = None
    output: Literal["native", "grammar", "prompt"] = "prompt"
    documents: Literal["file", "file_or_url", "document_url", "image_url"] | None = "file"
    most_stop_sequences: int | None = None
    tool_choice: bool = True
    stream_options: bool = True
    user_after_tool: bool = True
    foreign_turn: Mapping[str, Any] = MappingProxyType({})
    foreign_call: Mapping[str, Any] = MappingProxyType({})
    may_cut_prompt: bool | None = False
    media: MediaRules = MediaRules(image_types=_RASTER_IMAGES)
    schemas: SchemaRules = SchemaRules()
    openai_features: bool = False
    call_id: str | None = None
    system_role: bool = True
    blank_result: str = ""
    always_stream: bool = False
    max_tokens: float = math.inf
    no_limit_from: float = math.inf
    tools_need_no_effort: bool = False
    refused: Set[str] = frozenset()
    refused_in_history: Set[str] = frozenset()

    def refusing(self, name: str) -> "Quirks":
        """These quirks, with one more entry in `refused`."""
        return self._replace(refused={*self.refused, name})


_BASICS = "type title description properties required items enum anyOf minimum maximum"
BASIC_SCHEMAS = PLAINEST._replace(refused_keywords=AllKeywordsBut(_BASICS.split()))
NINE_CHARACTERS = r"[A-Za-z0-9]{9}"
# Google's stand-in for the signature of a call that Gemini did not make.
UNSIGNED_CALL = {
    "extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}
}

_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minItems", "maxItems"}

OPENAI = Quirks(
    max_tokens_field="max_completion_tokens",
    strict=StrictRules({"pattern", "multipleOf", *_BOUNDS}, {"format": _FORMATS}, recursion=True),
    output="native",
    most_stop_sequences=4,
    media=MediaRules(COMMON_IMAGES, PDF, max_files=500, uploads_to="openai"),
    # Only strict mode refuses a lookaround.
    schemas=SchemaRules(refused_regex=rf"(?!\(\?<?[=!])(?:{UNPORTABLE_REGEX})"),
    openai_features=True,
)

_OLLAMA = Quirks(
    documents=None,
    tool_choice=False,
    media=MediaRules(("image/jpeg", "image/png", "image/webp"), image_urls=False),
)
_MOONSHOT = Quirks(
    documents=None,
    foreign_turn={"reasoning_content": " "},
    media=MediaRules(COMMON_IMAGES, image_urls=False),
    schemas=SchemaRules(references=False, type_beside_union=False),
)
_BY_HOST = {
    "api.deepseek.com": Quirks(documents=None, foreign_turn={"reasoning_content": ""}),
    "api.groq.com": Quirks(
        documents=None, most_stop_sequences=4, media=MediaRules(COMMON_IMAGES, max_files=5)
    ),
    "api.kimi.com": _MOONSHOT,
    "api.mistral.ai": Quirks(
        strict=StrictRules(),
        output="grammar",
        documents="document_url",
        stream_options=False,
        user_after_tool=False,
        media=MediaRules(COMMON_IMAGES, max_files=8),
    ),
    "api.moonshot.ai": _MOONSHOT,
    "api.moonshot.cn": _MOONSHOT,
    "api.openai.com": OPENAI,
    "generativelanguage.googleapis.com": Quirks(
        output="grammar",
        documents="image_url",
        foreign_call=UNSIGNED_CALL,
        media=MediaRules(("image/jpeg", "image/png", "image/webp", "image/heic", "image/heif")),
        schemas=BASIC_SCHEMAS,
    ),
    "ollama.com": _OLLAMA,
}


def quirks_at(url: str) -> Quirks:
    """The quirks of the server at `url`, as far as its address shows them."""
    parts = urlsplit(url)
    quirks = _OLLAMA if parts.port == 11434 else _BY_HOST.get(parts.hostname or "", Quirks())
    # The servers that people run themselves all constrain their output by a grammar.
    return quirks._replace(output="grammar") if parts.scheme == "http" else quirks
