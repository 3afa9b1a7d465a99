"""A transcript as AG-UI messages, and the pieces that the stream shares with them."""

from collections.abc import Iterator

from ag_ui import core as ag

from agentloop.record import Json
from agentloop.transcript import DocumentPart, ImagePart, Message, TextPart, Transcript
from agentloop_web import view
from agentloop_web.state import PAUSED, ChatState
from agentloop_web.view import Call, SubAgentText


def history(state: ChatState) -> list[Json]:
    """The stored messages, and then those that the run has yet to read."""
    messages = messages_of(state.transcript, state.stored, paused=state.ending == PAUSED)
    messages += map(user_message, state.transcript.inbox)
    return [message.model_dump(mode="json", by_alias=True) for message in messages]


def messages_of(transcript: Transcript, end: int, *, paused: bool = False) -> list[ag.Message]:
    """The messages before the index `end`."""
    messages: list[ag.Message] = []
    prompt = None
    for index, message in enumerate(transcript.messages[:end]):
        if message.written_by_user:
            prompt = message
            messages.append(user_message(message))
        elif message.role == "assistant" and prompt:
            messages += _reply(transcript, index, view.reply_id(prompt, index), paused)
    return messages


def user_message(message: Message) -> ag.UserMessage:
    """A prompt."""
    if not view.files_of(message):
        return ag.UserMessage(id=message.id or "", content=message.text)
    parts = [p for p in message.content if isinstance(p, TextPart | ImagePart | DocumentPart)]
    return ag.UserMessage(id=message.id or "", content=[_content(part) for part in parts])


def _content(
    part: TextPart | ImagePart | DocumentPart,
) -> ag.TextPart | ag.ImagePart | ag.DocumentPart:
    if isinstance(part, TextPart):
        return ag.TextPart(text=part.text)
    source: ag.DataSource | ag.UrlSource = ag.UrlSource(value=part.url or "")
    if part.data is not None:
        source = ag.DataSource(value=part.data, mime_type=part.media_type or "")
    kind = ag.ImagePart if isinstance(part, ImagePart) else ag.DocumentPart
    return kind(source=source, metadata={"filename": part.name} if part.name else None)


def _reply(transcript: Transcript, index: int, id: str, paused: bool) -> Iterator[ag.Message]:
    """In the client's order: each result follows the message that made its call."""
    reply = transcript.messages[index]
    blocks = view.blocks_of(reply, id)
    for block in blocks:
        if block.kind == "reasoning":
            yield ag.ReasoningMessage(id=block.id, content=block.text)
    work: dict[str, list[Call | SubAgentText]] = {}
    for item in view.work_of(transcript, index, id, paused):
        work.setdefault(item.reply_id if isinstance(item, Call) else item.id, []).append(item)
    own = work.pop(id, [])
    message, *results = _with_results(id, reply.text, own, None)
    if reply.text or own:
        yield message
    yield from activities_of(reply, id)
    yield from results
    for reply_id, items in work.items():
        text = "".join(item.text for item in items if isinstance(item, SubAgentText))
        yield from _with_results(reply_id, text, items, items[0].agent)


def _with_results(
    id: str, text: str, items: list[Call | SubAgentText], agent: view.SubAgent | None
) -> Iterator[ag.Message]:
    calls = [item for item in items if isinstance(item, Call)]
    tool_calls = [
        ag.ToolCall(id=c.id, function=ag.FunctionCall(name=c.tool_name, arguments=c.block.text))
        for c in calls
    ]
    owner = agent.id if agent else None
    yield ag.AssistantMessage(
        id=id, content=text or None, tool_calls=tool_calls or None, subagent_run_id=owner
    )
    yield from (tool_message(call) for call in calls if call.has_ended)


def tool_message(call: Call) -> ag.ToolMessage:
    """A call's result. The event for it has no `error` field, so the metadata tells."""
    return ag.ToolMessage(
        id=f"{call.id}~result",
        tool_call_id=call.id,
        content=call.output,
        metadata=None if call.status == "done" else {"status": call.status},
        subagent_run_id=call.agent.id if call.agent else None,
    )


def activities_of(reply: Message, id: str) -> Iterator[ag.ActivityMessage]:
    """A reply's files and sources, for which AG-UI has no messages of their own."""
    files = [
        {"url": file.as_url(), "mediaType": file.media_type, "filename": file.name}
        for file in view.files_of(reply)
    ]
    sources = [source.model_dump() for source in view.sources_of(reply)]
    for kind, items in (("files", files), ("sources", sources)):
        if items:
            yield ag.ActivityMessage(id=f"{id}~{kind}", activity_type=kind, content={kind: items})
