"""A turn's blocks as the API takes them from a client, which is less than it writes itself."""

from agentloop.transcript import Origin
from agentloop.wire import Json

THINKING = ("thinking", "redacted_thinking")


def blocks_of(origin: Origin) -> list[Json]:
    """The blocks of a turn, also of one that came as several replies."""
    blocks: list[Json] = []
    for block in (block for item in origin.raw for block in item["content"]):
        if block["type"] != "text":
            blocks.append(block)
        elif block["text"].strip():
            blocks.append(_without_file_ids(block))
        elif blocks and blocks[-1]["type"] == "text":
            # A blank block is refused, but this one keeps two cited passages apart.
            blocks[-1] = {**blocks[-1], "text": blocks[-1]["text"] + block["text"]}
    while blocks and blocks[-1]["type"] in THINKING:
        blocks.pop()
    return blocks


def _without_file_ids(block: Json) -> Json:
    if not block.get("citations"):
        return block
    citations = [
        {name: value for name, value in citation.items() if name != "file_id"}
        for citation in block["citations"]
    ]
    return {**block, "citations": citations}
