"""Where the servers of OpenAI's APIs differ, as data."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit

from agentloop.wire.schemas import StrictRules


class Quirks(NamedTuple):
    """What one server takes. The defaults suit a server about which nothing is known.

    Attributes:
        strict: The rules of its strict mode, if it has one.
        output: How to ask for a typed result. A "grammar" binds every reply and may not be shown
            to the model, so the schema goes in the prompt too, and only there beside tools.
        documents: How it takes a PDF: in a "file" part, as data or also by URL; in a
            "document_url" part; or not at all.
        tool_choice: Whether it obeys `tool_choice`.
        stream_options: Whether it must be asked for a stream's usage.
        user_after_tool: Whether a user message may follow a tool's result.
        foreign_turn: Fields that it demands on a turn with calls that another model made.
        foreign_call: The same, on each such call.
        may_cut_prompt: Whether to check each reply's usage for a prompt that was cut short.
    """

    max_tokens_field: str = "max_tokens"
    strict: StrictRules | None = None
    output: Literal["native", "grammar", "prompt"] = "prompt"
    documents: Literal["file", "file_or_url", "document_url"] | None = "file"
    most_stop_sequences: int | None = None
    tool_choice: bool = True
    stream_options: bool = True
    user_after_tool: bool = True
    foreign_turn: Mapping[str, Any] = MappingProxyType({})
    foreign_call: Mapping[str, Any] = MappingProxyType({})
    may_cut_prompt: bool = False


_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minItems", "maxItems"}

OPENAI = Quirks(
    max_tokens_field="max_completion_tokens",
    strict=StrictRules({"pattern", "multipleOf", *_BOUNDS}, {"format": _FORMATS}, recursion=True),
    output="native",
    most_stop_sequences=4,
)

_OLLAMA = Quirks(documents=None, tool_choice=False)
# Google's stand-in for the signature of a call that Gemini did not make.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_BY_HOST = {
    "api.deepseek.com": Quirks(documents=None, foreign_turn={"reasoning_content": ""}),
    "api.groq.com": Quirks(documents=None, most_stop_sequences=4),
    "api.mistral.ai": Quirks(
        strict=StrictRules(),
        output="grammar",
        documents="document_url",
        stream_options=False,
        user_after_tool=False,
    ),
    "api.openai.com": OPENAI,
    "generativelanguage.googleapis.com": Quirks(
        output="grammar", foreign_call={"extra_content": _UNSIGNED}
    ),
    "ollama.com": _OLLAMA,
}

MISTRAL_MODELS = (
    "mistral",
    "mixtral",
    "magistral",
    "ministral",
    "devstral",
    "codestral",
    "pixtral",
)


def quirks_at(url: str) -> Quirks:
    """The quirks of the server at `url`, as far as its address shows them."""
    parts = urlsplit(url)
    quirks = _OLLAMA if parts.port == 11434 else _BY_HOST.get(parts.hostname or "", Quirks())
    # The servers that people run themselves all constrain their output by a grammar.
    return quirks._replace(output="grammar") if parts.scheme == "http" else quirks
