"""Reads a `RunAgentInput`. Its tools, context, state and earlier messages are left unread."""

from collections.abc import Collection
from typing import Annotated, Any

from ag_ui import core as ag
from pydantic import BaseModel, ConfigDict, FailFast, Field
from pydantic.alias_generators import to_camel
from starlette.exceptions import HTTPException

from agentloop import Result
from agentloop.transcript import StopReason, Transcript
from agentloop_web import view
from agentloop_web.agui.writing import AGUIWriter
from agentloop_web.stream import ChatStream, Span
from agentloop_web.submissions import (
    MAX_DECISIONS,
    MAX_PARTS,
    Piece,
    Submission,
    approval,
    attachment,
    prompt_of,
)


class _Model(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)


class _Input(_Model):
    """The official model would validate all of the history, which takes long for a bad one."""

    thread_id: str
    run_id: Annotated[str, Field(max_length=256)]
    messages: Annotated[list[dict[str, Any]], FailFast()]
    forwarded_props: Any = None
    resume: Annotated[list[ag.ResumeEntry], Field(max_length=MAX_DECISIONS)] | None = None


class _Answer(_Model):
    approved: Annotated[bool, Field(strict=True)]
    reason: str | None = None


class AGUIPost:
    """A request to an agent that runs the tools named in `server_tools` itself."""

    def __init__(self, server_tools: Collection[str], data: Any) -> None:
        self._server_tools = server_tools
        self._input = given = _Input.model_validate(data)
        properties = given.forwarded_props  # the page's own, and of any shape
        trigger = properties.get("trigger") if isinstance(properties, dict) else None
        rewrite = trigger if trigger in ("edit", "regenerate") else None
        self.submission = submission = Submission(given.thread_id, None, rewrite, given.run_id)
        if given.messages and given.messages[-1].get("role") == "user":
            message = ag.UserMessage.model_validate(_of_bounded_size(given.messages[-1]))
            submission.prompt = prompt_of(message.id, _pieces(message.content))
        elif rewrite:
            raise HTTPException(400, f"To {rewrite}, the last message must be the user's.")
        for entry in given.resume or ():
            answer = _Answer(approved=False)
            if entry.status == "resolved":
                answer = _Answer.model_validate(entry.payload)
            else:
                submission.cancelled.add(entry.interrupt_id)
            submission.approvals[entry.interrupt_id] = approval(answer.approved, answer.reason)
        for each in given.messages[-MAX_DECISIONS:]:
            if each.get("role") == "tool":
                self._read_result(ag.ToolMessage.model_validate(_of_bounded_size(each)))

    def _read_result(self, message: ag.ToolMessage) -> None:
        if message.error:
            result = Result(message.error, is_error=True)
        else:
            pieces = _pieces(message.content)
            texts = [piece for piece in pieces if isinstance(piece, str)]
            files = [piece for piece in pieces if not isinstance(piece, str)]
            result = Result(["\n".join(texts), *files] if files else "\n".join(texts))
        self.submission.results[message.tool_call_id] = result

    def stream(self, transcript: Transcript, known_before: int) -> ChatStream:
        """The stream of the prompt's answer, or else of all that has happened since the request."""
        prompt, messages = self.submission.prompt, transcript.messages
        last_prompt = view.prompt_indexes(transcript)[-1:]
        if prompt and last_prompt and messages[last_prompt[0]].id == prompt.id:
            span = Span(last_prompt[0])
        elif known_before and messages[known_before - 1].stop_reason is StopReason.PAUSED:
            span = Span(known_before - 1)
        else:
            span = Span(known_before, follows_history=True)
        given = self._input
        held = {m["id"]: m.get("role") for m in given.messages if isinstance(m.get("id"), str)}
        return ChatStream(AGUIWriter(given.thread_id, given.run_id, held, self._server_tools), span)


def _of_bounded_size(message: dict[str, Any]) -> dict[str, Any]:
    if isinstance(content := message.get("content"), list) and len(content) > MAX_PARTS:
        raise HTTPException(400, f"A message has at most {MAX_PARTS} parts.")
    return message


def _pieces(content: str | list[Any]) -> list[Piece]:
    return [content] if isinstance(content, str) else [_piece(part) for part in content]


def _piece(part: Any) -> Piece:
    if isinstance(part, ag.TextPart):
        return part.text
    url = part.source.value
    if isinstance(part.source, ag.DataSource):
        url = f"data:{part.source.mime_type};base64,{url}"
    name = part.metadata.get("filename") if isinstance(part.metadata, dict) else None
    return attachment(url, name if isinstance(name, str) else None)
