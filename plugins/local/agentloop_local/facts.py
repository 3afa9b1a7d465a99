"""What a GGUF file says about its model."""

from pathlib import Path
from typing import Any, NamedTuple

from agentloop.errors import ConfigurationError

ARCHITECTURES = ("llama", "qwen2", "qwen3")
SERVER_ADVICE = "Serve it with llama-server or Ollama, and use the provider compatible."


class Facts(NamedTuple):
    """The part of a model's metadata that prompts and replies depend on.

    Attributes:
        special: The id of each token that ordinary text must not turn into.
        control: Those of them that stand for no text, such as the end of a turn.
        add_bos: Whether every prompt starts with the token `bos`.
    """

    context_length: int
    template: str
    special: dict[str, int]
    control: frozenset[str]
    bos: str
    eos: str
    add_bos: bool = False


def read_facts(path: Path) -> Facts:
    """Read a file's metadata, or say why the model cannot run here."""
    from gguf import GGUFReader, TokenType

    try:
        # This also maps each tensor, so a file that is cut short never reaches native code.
        fields = GGUFReader(path).fields
    except Exception as error:
        raise ConfigurationError(f"{path} cannot be read as a whole GGUF file: {error}") from None

    def field(name: str, default: Any = None) -> Any:
        if name not in fields and default is None:
            raise ConfigurationError(f"{path} has no {name}: use the GGUF file of a chat model.")
        return fields[name].contents() if name in fields else default

    if (architecture := field("general.architecture")) not in ARCHITECTURES:
        raise ConfigurationError(
            f"{path} has the architecture {architecture}, and the provider local runs only "
            f"{', '.join(ARCHITECTURES)}. {SERVER_ADVICE}"
        )
    if path.suffix != ".gguf":
        raise ConfigurationError(f"The name of {path} must end in .gguf: rename it, or link to it.")
    tokens, kinds = field("tokenizer.ggml.tokens"), field("tokenizer.ggml.token_type")
    kept_whole = {TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN}
    special = {tokens[n]: n for n, kind in enumerate(kinds) if kind in kept_whole and tokens[n]}
    eos = field("tokenizer.ggml.eos_token_id")
    special[tokens[eos]] = eos
    return Facts(
        context_length=field(f"{architecture}.context_length"),
        template=field("tokenizer.chat_template"),
        special=special,
        control=frozenset(t for t, n in special.items() if kinds[n] == TokenType.CONTROL),
        bos=tokens[field("tokenizer.ggml.bos_token_id", eos)],
        eos=tokens[eos],
        add_bos=field("tokenizer.ggml.add_bos_token", False),
    )
