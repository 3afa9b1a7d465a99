"""A chat's changes as chunks of the UI message stream."""

from collections.abc import Sequence
from typing import Any

from agentloop.transcript import Message, Transcript
from agentloop_web import view
from agentloop_web.ai_sdk.history import call_fields, closing_parts, output_of, sub_agent_part
from agentloop_web.state import PAUSED, STOPPED, failure_of
from agentloop_web.view import Block, Call, SubAgentText

_FINISH_REASONS = {
    "refused": "content-filter",
    "truncated": "length",
    PAUSED: "tool-calls",
    STOPPED: "interrupted",
}


class AISDKWriter:
    """A `Writer`.

    Args:
        answer_id: The message that the client holds the beginning of, if any.
        in_step: Whether that has a step, which is then emptied and sent anew.
    """

    def __init__(self, answer_id: str | None = None, *, in_step: bool = False) -> None:
        self.output: list[str] = []
        self._answer_id, self._in_step = answer_id, in_step
        self._step_is_empty = False

    def _send(self, type: str, **fields: Any) -> None:
        self.output.append(f"data: {view.encode({'type': type, **fields})}\n\n")

    def begin(self, transcript: Transcript, index: int) -> None:
        if self._answer_id:
            self._send("start", messageId=self._answer_id)
        if self._in_step:
            self._empty_step()

    def begin_answer(self, transcript: Transcript, index: int) -> None:
        self._finish_step()
        prompt, *following = transcript.messages[index : index + 2]
        if not any(each.written_by_user for each in following):  # those share the last's answer
            self._send("start", messageId=view.answer_id(prompt))

    def begin_reply(self, id: str) -> None:
        if not self._step_is_empty:
            self._finish_step()
            self._send("start-step")
        self._in_step, self._step_is_empty = True, False

    def _finish_step(self) -> None:
        if self._in_step:
            self._send("finish-step")
        self._in_step = self._step_is_empty = False

    def _empty_step(self) -> None:
        self._send("reset-step")
        self._step_is_empty = True

    def open(self, block: Block) -> None:
        if block.kind == "call":
            self._send("tool-input-start", **_server_call(block))
        else:
            self._send(f"{block.kind}-start", id=block.id)

    def add(self, block: Block, text: str) -> None:
        if block.kind == "call":
            self._send("tool-input-delta", toolCallId=block.id, inputTextDelta=text)
        else:
            self._send(f"{block.kind}-delta", id=block.id, delta=text)

    def close(self, block: Block) -> None:
        if block.kind == "call":
            self._send("tool-input-available", **_server_call(block), input=block.arguments)
        else:
            self._send(f"{block.kind}-end", id=block.id)

    def end_reply(self, reply: Message, id: str) -> None:
        for part in closing_parts(reply):
            self._send(**part)

    def discard_reply(
        self, transcript: Transcript, index: int, still_open: Sequence[Block]
    ) -> None:
        self._empty_step()

    def show_call(self, call: Call, earlier: Call | None) -> None:
        fields, ids = call_fields(call), {"toolCallId": call.id, "approvalId": call.id}
        if call.status in ("approval", "result") or (call.agent and not earlier):
            self._send(
                "tool-input-available", **fields, toolName=call.tool_name, input=call.arguments
            )
        match call.status:
            case "approval":
                self._send("tool-approval-request", **ids)
            case "held":  # the client sends its decisions only once every call has one
                self._send("tool-approval-request", **ids, isAutomatic=True)
                self._send("tool-approval-response", approvalId=call.id, approved=True)
            case "denied":
                self._send("tool-approval-request", **ids)
                self._send("tool-approval-response", approvalId=call.id, approved=False)
                self._send("tool-output-denied", toolCallId=call.id)
            case "failed":
                self._send("tool-output-error", **fields, errorText=call.output)
            case "done":
                self._send("tool-output-available", **fields, output=output_of(call))

    def show_progress(self, call: Call, data: Any) -> None:
        self._send("tool-output-available", **call_fields(call), output=data, preliminary=True)

    def show_text(self, text: SubAgentText) -> None:
        self._send(**sub_agent_part(text))

    def end(self, ending: str, calls: Sequence[Call]) -> None:
        self._finish_step()
        if failure := failure_of(ending):
            self._send("error", errorText=failure)
        else:
            self._send("finish", finishReason=_FINISH_REASONS.get(ending, "stop"))
        self.output.append("data: [DONE]\n\n")


def _server_call(block: Block) -> dict[str, Any]:
    return {"toolCallId": block.id, "toolName": block.tool_name, "providerExecuted": True}
