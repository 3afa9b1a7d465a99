"""A chat's changes as AG-UI events."""

from collections.abc import Collection, Sequence
from typing import Any

from ag_ui import core as ag
from ag_ui.encoder import EventEncoder

from agentloop.transcript import Message, Transcript
from agentloop_web.agui.history import activities_of, messages_of, tool_message
from agentloop_web.state import STOPPED, failure_of
from agentloop_web.view import Block, Call, SubAgent, SubAgentText

APPROVAL_SCHEMA = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}

_ENCODER = EventEncoder()


class AGUIWriter:
    """A `Writer`, for a client that holds the messages whose ids and roles are in `held`.

    Only a call of one of the `server_tools` is sent as the model writes it. Any other may be the
    browser's to run, so it is withheld until the guards have settled its arguments.
    """

    def __init__(
        self, thread_id: str, run_id: str, held: dict[str, Any], server_tools: Collection[str]
    ) -> None:
        self._server_tools = server_tools
        self._withheld: set[str] = set()
        self._written_arguments: dict[str, Any] = {}
        self.output: list[str] = []
        self._thread_id, self._run_id, self._held = thread_id, run_id, list(held)
        self._reply_id, self._first_index = "", 0
        self._reasoning = {id: None for id, role in held.items() if role == "reasoning"}
        self._sub_agents: dict[SubAgent, bool] = {}  # whether each is still active
        self._send(ag.RunStartedEvent(thread_id=thread_id, run_id=run_id))

    def _send(self, *events: ag.BaseEvent) -> None:
        self.output += map(_ENCODER.encode, events)

    def begin(self, transcript: Transcript, index: int) -> None:
        self._first_index = index
        at_prompt = any(each.written_by_user for each in transcript.messages[index : index + 1])
        messages = messages_of(transcript, index + at_prompt)
        ids = [message.id for message in messages]
        known = set(ids)
        kept = [id for id in self._held if id in known]
        self._replace_history(messages, reorder=kept != ids[: len(kept)])

    def begin_answer(self, transcript: Transcript, index: int) -> None:
        if index != self._first_index:
            self._replace_history(messages_of(transcript, index + 1), reorder=False)

    def _replace_history(self, messages: list[ag.Message], *, reorder: bool) -> None:
        """The client keeps its own order for the messages that it has, so it must first drop them.

        It drops reasoning and activities only for a snapshot that has one of their kind.
        """
        if not any(message.role == "reasoning" for message in messages):
            # The client would keep its own, so that is emptied. A retry fills it again.
            messages += [ag.ReasoningMessage(id=id, content="") for id in self._reasoning]
        if reorder:
            one_of_each = {each.role: each for each in messages}
            kinds = [one_of_each[role] for role in ("reasoning", "activity") if role in one_of_each]
            stand_ins = [each.model_copy(update={"id": f"~{each.role}"}) for each in kinds]
            self._send(ag.MessagesSnapshotEvent(messages=stand_ins))
        self._send(ag.MessagesSnapshotEvent(messages=messages))

    def begin_reply(self, id: str) -> None:
        self._reply_id = id

    def open(self, block: Block) -> None:
        if block.kind == "call" and block.tool_name not in self._server_tools:
            self._withheld.add(block.id)
        elif block.kind == "call":
            self._send(_call_start(block, self._reply_id, None))
        elif block.kind == "text":
            self._send(ag.TextMessageStartEvent(message_id=self._reply_id, role="assistant"))
        else:
            self._reasoning[block.id] = None
            self._send(ag.ReasoningStartEvent(message_id=block.id))
            self._send(ag.ReasoningMessageStartEvent(message_id=block.id))

    def add(self, block: Block, text: str) -> None:
        if block.id in self._withheld:
            return
        if block.kind == "call":
            self._send(ag.ToolCallArgsEvent(tool_call_id=block.id, delta=text))
        elif block.kind == "text":
            self._send(ag.TextMessageContentEvent(message_id=self._reply_id, delta=text))
        else:
            self._send(ag.ReasoningMessageContentEvent(message_id=block.id, delta=text))

    def close(self, block: Block) -> None:
        if block.id in self._withheld:
            return
        if block.kind == "call":
            self._written_arguments[block.id] = block.arguments
            self._send(ag.ToolCallEndEvent(tool_call_id=block.id))
        elif block.kind == "text":
            self._send(ag.TextMessageEndEvent(message_id=self._reply_id))
        else:
            self._send(ag.ReasoningMessageEndEvent(message_id=block.id))
            self._send(ag.ReasoningEndEvent(message_id=block.id))

    def end_reply(self, reply: Message, id: str) -> None:
        for each in activities_of(reply, id):
            fields = each.model_dump(include={"activity_type", "content"}, by_alias=False)
            self._send(ag.ActivitySnapshotEvent(message_id=each.id, **fields))

    def discard_reply(
        self, transcript: Transcript, index: int, still_open: Sequence[Block]
    ) -> None:
        for block in still_open:
            self.close(block)
            self._withheld.discard(block.id)
            self._written_arguments.pop(block.id, None)
        self._replace_history(messages_of(transcript, index), reorder=False)

    def show_call(self, call: Call, earlier: Call | None) -> None:
        owner = self._activate(call.agent)
        if call.agent and not earlier:
            self._withheld.add(call.id)
        # The client has the arguments as the model wrote them. A guard may have edited them even
        # before this stream first looked at the call.
        shown = self._written_arguments.pop(call.id, (earlier or call).arguments)
        # A call that has ended has the model's own arguments again, which need not be sent.
        is_edited = shown != call.arguments and not call.has_ended
        if call.is_reviewed and (call.id in self._withheld or is_edited):
            self._withheld.discard(call.id)
            ids: dict[str, Any] = {"tool_call_id": call.id, "subagent_run_id": owner}
            self._send(_call_start(call.block, call.reply_id, owner))
            self._send(ag.ToolCallArgsEvent(**ids, delta=call.block.text))
            self._send(ag.ToolCallEndEvent(**ids))
        if call.has_ended:
            for agent in self._active():
                if agent.call_id == call.id:
                    self._finish(agent, None if call.status == "done" else call.output)
            result = tool_message(call)
            fields = result.model_dump(exclude={"id"}, by_alias=False)
            self._send(ag.ToolCallResultEvent(message_id=result.id, **fields))

    def show_progress(self, call: Call, data: Any) -> None:
        value, owner = {"toolCallId": call.id, "data": data}, self._activate(call.agent)
        self._send(ag.CustomEvent(name="tool_progress", value=value, subagent_run_id=owner))

    def show_text(self, text: SubAgentText) -> None:
        ids: dict[str, Any] = {"message_id": text.id, "subagent_run_id": self._activate(text.agent)}
        self._send(ag.TextMessageStartEvent(**ids, role="assistant"))
        self._send(ag.TextMessageContentEvent(**ids, delta=text.text))
        self._send(ag.TextMessageEndEvent(**ids))

    def _activate(self, agent: SubAgent | None) -> str | None:
        """A sub-agent's id. The first use announces it."""
        if agent and agent not in self._sub_agents:
            parent, self._sub_agents[agent] = self._activate(agent.parent), True
            started = ag.SubagentStartedEvent(
                subagent_run_id=agent.id,
                name=agent.name,
                parent_subagent_run_id=parent,
                parent_tool_call_id=agent.call_id,
            )
            self._send(started)
        return agent.id if agent else None

    def _active(self) -> list[SubAgent]:
        return [agent for agent, is_active in reversed(self._sub_agents.items()) if is_active]

    def _finish(self, agent: SubAgent, failure: str | None) -> None:
        self._sub_agents[agent] = False
        if failure:
            self._send(ag.SubagentErrorEvent(subagent_run_id=agent.id, message=failure))
        else:
            self._send(ag.SubagentFinishedEvent(subagent_run_id=agent.id))

    def end(self, ending: str, calls: Sequence[Call]) -> None:
        if failure := failure_of(ending):
            return self._send(ag.RunErrorEvent(message=failure, code=ending))
        suspended = ag.SubagentFinishedSuspendedOutcome()
        for agent in self._active():
            self._send(ag.SubagentFinishedEvent(subagent_run_id=agent.id, outcome=suspended))
        ids: dict[str, Any] = {"thread_id": self._thread_id, "run_id": self._run_id}
        self._send(ag.RunFinishedEvent(**ids, outcome=_outcome(ending, calls)))


def _call_start(block: Block, reply_id: str, owner: str | None) -> ag.ToolCallStartEvent:
    return ag.ToolCallStartEvent(
        tool_call_id=block.id,
        tool_call_name=block.tool_name,
        parent_message_id=reply_id,
        subagent_run_id=owner,
    )


def _outcome(ending: str, calls: Sequence[Call]) -> ag.RunFinishedOutcome:
    """An outcome is of one kind, so the browser is given its calls once no approval waits."""
    if ending == STOPPED:
        return ag.RunFinishedCancelledOutcome()
    if interrupts := [_interrupt(call) for call in calls if call.status == "approval"]:
        return ag.RunFinishedInterruptOutcome(interrupts=interrupts)
    pending = [call.id for call in calls if call.status == "result"]
    return ag.RunFinishedSuccessOutcome(pending_tool_call_ids=pending or None)


def _interrupt(call: Call) -> ag.Interrupt:
    return ag.Interrupt(
        id=call.id,
        reason="tool_call",
        tool_call_id=call.id,
        response_schema=APPROVAL_SCHEMA,
        metadata={"toolName": call.tool_name, "arguments": call.arguments},
        subagent_run_id=call.agent.id if call.agent else None,
    )
