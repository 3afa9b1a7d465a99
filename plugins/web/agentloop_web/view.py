"""What a chat window may see of a transcript, in terms that both protocols share.

The history and the live stream are both made from these, so that a reload changes nothing.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic_core import to_json

from agentloop.transcript import (
    DENIED,
    NEVER_RAN,
    OUTCOME_UNKNOWN,
    DocumentPart,
    ImagePart,
    Message,
    Source,
    ToolResultPart,
    Transcript,
)
from agentloop_web.state import NOT_RUN

TOOL_FAILED = "The tool failed."

CallStatus = Literal["running", "held", "approval", "result", "done", "failed", "denied"]


@dataclass(frozen=True)
class Block:
    """A piece of a reply that can arrive bit by bit. A call's `text` is its arguments' JSON."""

    kind: Literal["text", "reasoning", "call"]
    id: str
    text: str = ""
    tool_name: str = ""
    arguments: Any = None


@dataclass(frozen=True)
class SubAgent:
    """A run that the call `call_id` started."""

    id: str
    name: str
    call_id: str
    parent: "SubAgent | None"


@dataclass(frozen=True)
class SubAgentText:
    """The text of one of a sub-agent's replies."""

    id: str
    agent: SubAgent
    text: str


@dataclass(frozen=True)
class Call:
    """A tool call and where it stands.

    Attributes:
        status: While the run is paused, a call waits for an "approval" or for the browser's
            "result", or it is "held" until the others have theirs.
        reply_id: The reply that made it.
        agent: The sub-agent that made it, if one did.
        is_reviewed: Whether the `before_tool` guards have had their say.
    """

    id: str
    tool_name: str
    arguments: Any
    status: CallStatus
    output: str
    reply_id: str
    agent: SubAgent | None = None
    is_reviewed: bool = True

    @property
    def has_ended(self) -> bool:
        """Whether it has its result."""
        return self.status in ("done", "failed", "denied")

    @property
    def block(self) -> Block:
        """The call as a piece of its reply."""
        return _call_block(self.id, self.tool_name, self.arguments)

    def as_begun(self) -> "Call":
        """The call as it was first."""
        return replace(self, status="running", output="")


def encode(value: Any) -> str:
    """JSON that any browser can parse."""
    return to_json(value, inf_nan_mode="null").decode()


def revision_of(prompt: Message) -> int:
    """The revision of the chat in which this prompt was last asked."""
    revision = prompt.metadata.get("revision")
    return revision if isinstance(revision, int) else 0


def answer_id(prompt: Message) -> str:
    """The id of all that answers a prompt. A regenerated answer has another."""
    return f"{prompt.id}~{revision_of(prompt)}"


def reply_id(prompt: Message, index: int) -> str:
    """The id of the reply at this index in the transcript, which is known before it is written."""
    return f"{answer_id(prompt)}~{index}"


def prompt_indexes(transcript: Transcript) -> list[int]:
    """Where the user's own messages stand."""
    return [index for index, each in enumerate(transcript.messages) if each.written_by_user]


def index_of(transcript: Transcript, prompt_id: str | None) -> int | None:
    """Where the user's message with this id stands, unless it is unknown or still unread."""
    for index in reversed(range(len(transcript.messages))):
        message = transcript.messages[index]
        if message.id == prompt_id and message.written_by_user:
            return index
    return None


def blocks_of(reply: Message, id: str) -> list[Block]:
    """A reply's reasoning, text and calls. Neighbours of one kind are joined, as deltas are."""
    blocks: list[Block] = []
    for number, part in enumerate(reply.content):
        if part.type == "tool_call":
            blocks.append(_call_block(part.id, part.tool_name, part.arguments))
        elif part.type == "hosted_tool":
            blocks.append(_call_block(f"{id}~hosted{number}", part.kind, part.arguments))
        elif (part.type == "text" or part.type == "thinking") and part.text:
            kind: Literal["text", "reasoning"] = "text" if part.type == "text" else "reasoning"
            earlier = blocks.pop().text if blocks and blocks[-1].kind == kind else ""
            blocks.append(Block(kind, f"{id}~{len(blocks)}", earlier + part.text))
    return blocks


def _call_block(id: str, tool_name: str, arguments: Any) -> Block:
    return Block("call", id, encode(arguments), tool_name, arguments)


def sources_of(reply: Message) -> list[Source]:
    """The pages that a reply found or cites. A link of another scheme could run a script."""
    found: dict[str, Source] = {}
    for part in reply.content:
        for source in getattr(part, "citations", None) or getattr(part, "sources", ()):
            if source.url and source.url.lower().startswith(("https://", "http://")):
                found.setdefault(source.url, Source(url=source.url, title=source.title))
    return list(found.values())


def files_of(message: Message) -> list[ImagePart | DocumentPart]:
    """A message's images and documents."""
    return [part for part in message.content if isinstance(part, ImagePart | DocumentPart)]


def work_of(
    transcript: Transcript, index: int, id: str, paused: bool, agent: SubAgent | None = None
) -> Iterator[Call | SubAgentText]:
    """The calls of the reply at `index`, each followed by what its sub-agents said and called."""
    reply, *following = transcript.messages[index : index + 2]
    results = {result.call_id: result for each in following for result in each.tool_results}
    for number, part in enumerate(reply.content):
        if part.type == "hosted_tool":
            status: CallStatus = "failed" if part.is_error else "done"
            output = TOOL_FAILED if part.is_error else part.output
            yield Call(f"{id}~hosted{number}", part.kind, part.arguments, status, output, id, agent)
        elif part.type == "tool_call":
            state, result = transcript.call_states.get(part.id), results.get(part.id)
            arguments, status, output = part.arguments, "running", ""
            if result:
                status, output = _shown(result)
            elif paused:
                status = (state and state.waits_for) or "held"
            if state and (state.waits_for or state.approved) and state.arguments is not None:
                # Whoever decides must see the arguments as the tool will get them.
                arguments = state.arguments
            is_reviewed = bool(result or state or paused or part.id in transcript.started_calls)
            yield Call(part.id, part.tool_name, arguments, status, output, id, agent, is_reviewed)
            for count, run in enumerate(transcript.sub_agents.get(part.id, ())):
                name = (run.identity and run.identity.agent_name) or part.tool_name
                sub_agent = SubAgent(f"{part.id}~{count}", name, part.id, agent)
                yield from _sub_agents_work(run, sub_agent, paused and not result, bool(result))


def _sub_agents_work(
    run: Transcript, agent: SubAgent, paused: bool, given_up: bool
) -> Iterator[Call | SubAgentText]:
    if given_up and (results := run.closing_results()):
        run = run.working_copy()
        for result in results:
            run.apply(result)
    for index, message in enumerate(run.messages):
        if message.role == "assistant":
            if message.text:
                yield SubAgentText(f"{agent.id}~{index}", agent, message.text)
            yield from work_of(run, index, f"{agent.id}~{index}", paused, agent)


def _shown(result: ToolResultPart) -> tuple[CallStatus, str]:
    """An error's text is written for the model, and may name exceptions, tools or guards."""
    if not result.is_error:
        return "done", result.content
    if result.content.startswith(DENIED):
        return "denied", "The call was denied."
    is_ours = result.content in (NEVER_RAN, NOT_RUN, OUTCOME_UNKNOWN)
    return "failed", result.content if is_ours else TOOL_FAILED
