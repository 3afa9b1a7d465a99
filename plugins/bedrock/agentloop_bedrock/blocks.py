"""Writes one message as Converse's turns, and puts cache points among their blocks."""

from collections.abc import Iterable

from agentloop.errors import ConfigurationError
from agentloop.transcript import MediaPart, Message, Part, ToolResultPart
from agentloop.wire import Items, Json
from agentloop_bedrock.files import file_block
from agentloop_bedrock.models import Traits

# Bedrock merges neighbouring turns of one role, so only a turn of the other keeps two apart.
ASSISTANT_FILLER = "I have the results."
USER_FILLER = "Go on."


def turn(role: str, blocks: list[Json]) -> Json:
    """One item of `messages`."""
    return {"role": role, "content": blocks}


def assistant_blocks(message: Message) -> list[Json]:
    """The blocks of a reply that is rebuilt from its parts."""
    blocks: list[Json] = []
    for part in message.content:
        if part.type == "text":
            blocks.append({"text": part.text})
        elif part.type == "tool_call":
            call = {"toolUseId": part.id, "name": part.tool_name, "input": part.arguments}
            blocks.append({"toolUse": call})
        else:
            raise ConfigurationError(
                f"Bedrock takes no {part.type} in an assistant message: move it to a user's."
            )
    return blocks


def with_calls_apart(blocks: list[Json]) -> list[Json]:
    """A reply as turns, for a model that takes no text in a turn of calls."""
    calls = [block for block in blocks if "toolUse" in block]
    said = [block for block in blocks if "text" in block]
    if not (calls and said):
        return [turn("assistant", blocks)]
    filler = turn("user", [{"text": USER_FILLER}])
    return [turn("assistant", said), filler, turn("assistant", calls)]


def user_turns(message: Message, traits: Traits) -> list[Json]:
    """The results, and then whatever else was said, with the files that no result may hold."""
    results = [_result(result, traits) for result in message.tool_results]
    said: list[Json] = []
    for result in message.tool_results:
        if moved := [file for file in result.media if file.type not in traits.in_results]:
            label = f"Files from the call {result.call_id} of {result.tool_name}:"
            said += [{"text": label}, *map(file_block, moved)]
    said += _said(message.content)
    kinds = {kind for block in said for kind in block}
    if "document" in kinds and "text" not in kinds:  # the API takes no document alone
        said.append({"text": "See the attached document."})
    if results and not kinds <= set(traits.beside_results):
        filler = turn("assistant", [{"text": ASSISTANT_FILLER}])
        return [turn("user", results), filler, turn("user", said)]
    return [turn("user", results + said)]


def _said(parts: Iterable[Part]) -> list[Json]:
    blocks: list[Json] = []
    for part in parts:
        if part.type == "text":
            blocks.append({"text": part.text})
        elif isinstance(part, MediaPart):
            blocks.append(file_block(part))
    return blocks


def _result(result: ToolResultPart, traits: Traits) -> Json:
    fields: Json = {"toolUseId": result.call_id}
    files = [file_block(file) for file in result.media if file.type in traits.in_results]
    text = result.content
    if result.is_error:
        if traits.result_status and not files:  # Claude takes only text beside the flag
            fields["status"] = "error"
        else:
            text = f"The tool failed. {text}".strip()
    content = [{"text": text}, *files] if text.strip() else files
    # The API takes neither blank text nor an empty list.
    return {"toolResult": {**fields, "content": content or [{"text": "(no text)"}]}}


def with_cache_point(turns: Items, point: Json, traits: Traits) -> Items:
    """The turns, with a cache point as late in the last one as the model takes it."""
    if not turns or turns[-1]["role"] != "user":
        return turns
    blocks = turns[-1]["content"]
    if traits.cache_points == "prompts" and "toolResult" in blocks[0]:
        return turns
    end = len(blocks)
    while end and not _may_precede_cache_point(blocks[end - 1], traits):
        end -= 1
    return [*turns[:-1], turn("user", [*blocks[:end], point, *blocks[end:]])] if end else turns


def _may_precede_cache_point(block: Json, traits: Traits) -> bool:
    if "document" in block:  # Bedrock turns the others into text, and moves that
        return traits.is_claude and block["document"]["format"] == "pdf"
    return not block.keys() & {"video", "audio"}
