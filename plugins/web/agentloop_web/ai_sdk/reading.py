"""Reads what `DefaultChatTransport` posts, and finds what its client still lacks."""

from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, FailFast, Field, ValidationError
from pydantic.alias_generators import to_camel
from starlette.exceptions import HTTPException

from agentloop import Result
from agentloop.transcript import Transcript
from agentloop_web import view
from agentloop_web.ai_sdk.writing import AISDKWriter
from agentloop_web.stream import ChatStream, Span
from agentloop_web.submissions import Piece, Submission, approval, attachment, prompt_of

MAX_ANSWER_PARTS = 20_000


class _Model(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, strict=True)


class _Approval(_Model):
    approved: bool | None = None
    reason: str | None = None


class _Part(_Model):
    type: str
    text: str = ""
    url: str = ""
    filename: str | None = None
    tool_call_id: str = ""
    state: str | None = None
    approval: _Approval | None = None
    output: Any = None
    error_text: str | None = None


class _Message(_Model):
    id: str
    role: Literal["user", "assistant"]
    parts: Annotated[list[_Part], FailFast(), Field(max_length=MAX_ANSWER_PARTS)]


class _Body(_Model):
    id: str
    messages: Annotated[list[Any], Field(min_length=1)]
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None


class AISDKPost:
    """A request. Only its last message is read, and the decisions in an answer just before it."""

    def __init__(self, data: Any) -> None:
        body = _Body.model_validate(data)
        self._last = last = _Message.model_validate(body.messages[-1])
        self.submission = submission = Submission(body.id)
        if last.role == "assistant":
            submission.answer_id = last.id
            for part in last.parts:
                self._read_decision(part)
            return
        submission.prompt = prompt_of(last.id, [_piece(part) for part in last.parts])
        if body.trigger == "regenerate-message":
            submission.rewrite = "regenerate"
            submission.key = body.message_id if body.message_id != last.id else None
        elif body.message_id == last.id:
            submission.rewrite = "edit"
        elif len(body.messages) > 1:
            with suppress(ValidationError):  # a client's history may hold anything
                for part in _Message.model_validate(body.messages[-2]).parts:
                    self._read_decision(part)

    def _read_decision(self, part: _Part) -> None:
        submission, call_id = self.submission, part.tool_call_id
        if part.state == "approval-responded" and part.approval:
            if part.approval.approved is not None:
                decision = approval(part.approval.approved, part.approval.reason)
                submission.approvals[call_id] = decision
        elif part.state == "output-available":
            submission.results[call_id] = Result(part.output)
        elif part.state == "output-error":
            submission.results[call_id] = Result(part.error_text or "It failed.", is_error=True)

    def stream(self, transcript: Transcript, known_before: int) -> ChatStream:
        """The stream of the prompt's answer, or of the rest of the answer that the client holds."""
        if self._last.role == "user":
            return ChatStream(AISDKWriter(), Span(self._last.id, self._last.id))
        prompt_id = self._last.id.partition("~")[0]
        first = view.index_of(transcript, prompt_id) or 0
        # The client adds to its copy of the message. Its last step is sent anew, and the rest too.
        steps = sum(part.type == "step-start" for part in self._last.parts)
        start = first + 1
        for index, message in enumerate(transcript.messages[start:], start):
            if message.written_by_user or not steps:
                break
            if message.role == "assistant":
                steps -= 1
                start = index + 1 if steps else index
        has_step = any(part.type == "step-start" for part in self._last.parts)
        return ChatStream(AISDKWriter(self._last.id, in_step=has_step), Span(start, prompt_id))


def _piece(part: _Part) -> Piece:
    if part.type not in ("text", "file"):
        raise HTTPException(400, "A user's message has only text and file parts.")
    return part.text if part.type == "text" else attachment(part.url, part.filename)


def resumed_span(transcript: Transcript) -> Span:
    """The last answer, and any before it in the same run, of which the client may hold half."""
    messages, indexes = transcript.messages, view.prompt_indexes(transcript)
    last = transcript.inbox[-1] if transcript.inbox else messages[indexes[-1]]
    beginnings = [index for index in indexes if not messages[index].metadata.get("steered")]
    return Span(beginnings[-1] if beginnings else 0, last.id)
