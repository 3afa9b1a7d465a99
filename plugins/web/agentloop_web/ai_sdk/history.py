"""A transcript as `UIMessage`s, and the parts that the stream shares with them."""

from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

from agentloop.record import Json
from agentloop.transcript import DocumentPart, ImagePart, Message, Transcript
from agentloop_web import view
from agentloop_web.state import PAUSED, ChatState
from agentloop_web.view import Call, SubAgentText


def history(state: ChatState) -> list[Json]:
    """The stored messages, and then those that the run has yet to read."""
    transcript, messages = state.transcript, []
    prompt = None
    for index, message in enumerate(transcript.messages[: state.stored]):
        if message.written_by_user:
            prompt = message
            messages.append(_user_message(message))
        elif message.role == "assistant" and prompt:
            if messages[-1]["role"] == "user":
                messages.append(_empty_answer(prompt))
            id = view.reply_id(prompt, index)
            messages[-1]["parts"] += _step(transcript, index, id, state.ending == PAUSED)
    if prompt and transcript.inbox and messages[-1]["role"] == "user":
        messages.append(_empty_answer(prompt))  # or a resumed stream would put it at the end
    return [*messages, *map(_user_message, transcript.inbox)]


def _empty_answer(prompt: Message) -> Json:
    return {"id": view.answer_id(prompt), "role": "assistant", "parts": []}


def _user_message(message: Message) -> Json:
    parts = [
        {"type": "text", "text": part.text} if part.type == "text" else _file(part)
        for part in message.content
        if part.type == "text" or part.type == "image" or part.type == "document"
    ]
    return {"id": message.id, "role": "user", "parts": parts}


def _step(transcript: Transcript, index: int, id: str, paused: bool) -> Iterator[Json]:
    reply = transcript.messages[index]
    work = {item.id: item for item in view.work_of(transcript, index, id, paused)}
    yield {"type": "step-start"}
    for block in view.blocks_of(reply, id):
        if block.kind == "call":
            yield _work_part(work.pop(block.id))
        else:
            named = {"id": block.id} if block.kind == "reasoning" else {}
            yield {"type": block.kind, **named, "text": block.text, "state": "done"}
    yield from closing_parts(reply)
    yield from map(_work_part, work.values())


def _work_part(item: Call | SubAgentText) -> Json:
    if isinstance(item, SubAgentText):
        return sub_agent_part(item)
    part = {"type": f"tool-{item.tool_name}", "input": item.arguments, **call_fields(item)}
    match item.status:
        case "approval":
            return part | {"state": "approval-requested", "approval": {"id": item.id}}
        case "held":
            approval = {"id": item.id, "isAutomatic": True, "approved": True}
            return part | {"state": "approval-responded", "approval": approval}
        case "denied":
            return part | {"state": "output-denied", "approval": {"id": item.id, "approved": False}}
        case "failed":
            return part | {"state": "output-error", "errorText": item.output}
        case "done":
            return part | {"state": "output-available", "output": output_of(item)}
    return part | {"state": "input-available"}


def call_fields(call: Call) -> Json:
    """Only a call that waits for the browser is the client's.

    For any other, `providerExecuted` keeps the client from running it, and from posting its result
    back for ever.
    """
    fields = {"toolCallId": call.id, "providerExecuted": call.status != "result"}
    if call.agent:
        fields["toolMetadata"] = {"agent": call.agent.name, "parentCallId": call.agent.call_id}
    return fields


def output_of(call: Call) -> Any:
    """A result as an object or an array if it is one, and otherwise as text."""
    try:
        is_structured = call.output.startswith(("{", "["))
        return from_json(call.output, allow_inf_nan=False) if is_structured else call.output
    except ValueError:
        return call.output


def sub_agent_part(text: SubAgentText) -> Json:
    """A sub-agent's words, as a data part."""
    data = {"agent": text.agent.name, "parentCallId": text.agent.call_id, "text": text.text}
    return {"type": "data-sub-agent", "id": text.id, "data": data}


def closing_parts(reply: Message) -> Iterator[Json]:
    """A reply's files and sources."""
    yield from map(_file, view.files_of(reply))
    for source in view.sources_of(reply):
        title = {"title": source.title} if source.title else {}
        yield {"type": "source-url", "sourceId": source.url, "url": source.url, **title}


def _file(part: ImagePart | DocumentPart) -> Json:
    name = {"filename": part.name} if part.name else {}
    return {"type": "file", "mediaType": part.media_type or "", "url": part.as_url(), **name}
