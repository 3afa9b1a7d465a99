"""Where a request's cache markers go.

Writing the cache costs a quarter extra, so only what is likely to be read again is marked. Of the
four markers that a request may have, one ends the tools, one the system prompt, one the request
before this one, and one this request.
"""

from agentloop.provider import ModelRequest, ToolSchema
from agentloop.transcript import Message
from agentloop.wire import Json

# A marker finds an earlier entry this many blocks back. Bedrock, which a gateway may hide, counts
# each call and each result.
BLOCKS_LOOKED_BACK = 20


class MarkedTool(ToolSchema):
    """The last tool that the model sees from the start."""

    marker: Json


class MarkedMessage(Message):
    """The message at which the request before this one ended."""

    marker: Json


def with_inner_markers(request: ModelRequest, marker: Json) -> ModelRequest:
    """Single out the last tool and, after a wide turn, the end of the last cache entry."""
    tools, messages = list(request.tools), request.messages
    # Conversations share the tools even if they have no system prompt, or each has its own.
    if shown := [place for place, tool in enumerate(tools) if not tool.deferred]:
        tools[shown[-1]] = MarkedTool.model_construct(**vars(tools[shown[-1]]), marker=marker)
    turn = next((n for n in reversed(range(len(messages))) if messages[n].role != "user"), 0)
    is_wide = sum(map(_blocks, messages[turn:])) >= BLOCKS_LOOKED_BACK
    if turn and is_wide and messages[turn - 1].role == "user":
        marked = MarkedMessage.model_construct(**vars(messages[turn - 1]), marker=marker)
        messages = (*messages[: turn - 1], marked, *messages[turn:])
    return request.model_copy(update={"tools": tuple(tools), "messages": messages})


def _blocks(message: Message) -> int:
    """A hosted call and its result are two blocks, and each file in a result may count as one."""
    hosted = sum(part.type == "hosted_tool" for part in message.content)
    return len(message.content) + hosted + sum(len(each.media) for each in message.tool_results)
