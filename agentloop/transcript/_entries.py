"""The changes that a transcript goes through. Stores keep them, and `apply` replays them.

Whatever a run's next step depends on is one of them, so that any process can take that step.
"""

import json
from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, JsonValue, Tag, TypeAdapter, ValidationError

from agentloop._usage import Usage
from agentloop.errors import TranscriptError, describe
from agentloop.record import Json, Record, is_unset
from agentloop.transcript._messages import Message, from_version_1
from agentloop.transcript._parts import ToolResultPart


class ToolStart(Record):
    """A call is about to run. It is `withdrawn` if the run then stopped before the call began."""

    call_id: str
    withdrawn: bool = False


class CallState(Record):
    """Where a pending call stands. It replaces any earlier state of that call.

    Attributes:
        waits_for: A person's decision, or the result of an external tool.
        approved: Someone has allowed the call.
        arguments: What the tool will get, if that is not what the model wrote.
        edited: A person or a guard changed the arguments, which the model is told.
    """

    kind: Literal["call_state"] = "call_state"
    call_id: str
    waits_for: Literal["approval", "result"] | None = None
    approved: bool = False
    arguments: Json | None = None
    edited: bool = False


class Identity(Record):
    """Says which conversation this is.

    Attributes:
        agent_name: Of the agent that began it.
        parent_id: The conversation that it works for, if it is a sub-agent's.
    """

    kind: Literal["identity"] = "identity"
    conversation_id: str
    agent_name: str | None = None
    parent_id: str | None = None


class Offer(Record):
    """What the next replies were asked with. A reply can call only the tools that it was offered.

    Attributes:
        agent: The name of the agent that asked, if the conversation had been handed over.
        tools: Their names, or None if they are unknown.
        max_tokens: The agent's allowance for a reply.
        deferred: The names of the tools that a search can find, and has not found yet.
    """

    kind: Literal["offer"] = "offer"
    agent: str | None = None
    tools: tuple[str, ...] | None = None
    max_tokens: int | None = None
    deferred: tuple[str, ...] = Field(default=(), exclude_if=is_unset)


class Handoff(Record):
    """The agent of this name has the conversation, once it is `after_messages` long."""

    kind: Literal["handoff"] = "handoff"
    agent: str
    after_messages: int


class Charge(Record):
    """What one attempt at a model call used.

    Attributes:
        outcome: The reply was kept; or it was cut off at `max_tokens` and is asked for again; or
            the attempt failed, was blocked or was interrupted.
        sub_agent: Whether a sub-agent made the attempt.
    """

    kind: Literal["charge"] = "charge"
    provider: str
    model: str
    usage: Usage
    estimated_cost_usd: float | None = None
    outcome: Literal["kept", "cut", "failed"] = "kept"
    sub_agent: bool = False

    @property
    def usd(self) -> float | None:
        """The reported cost, or else the estimate."""
        return self.estimated_cost_usd if self.usage.cost_usd is None else self.usage.cost_usd


class BudgetStart(Record):
    """A spend limit that is per run counts from here."""

    kind: Literal["budget_start"] = "budget_start"


class Note(Record):
    """What a hook keeps under `key`, such as a compaction's summary. None removes it."""

    kind: Literal["note"] = "note"
    key: str
    value: JsonValue


class Queued(Record):
    """A user's message that waits for the run's next step."""

    kind: Literal["queued"] = "queued"
    message: Message


class Retraction(Record):
    """The last message, a truncated answer, is taken back so that it can be asked for again."""

    kind: Literal["retraction"] = "retraction"


class SubAgentEntry(Record):
    """A change to the transcript of a run that a tool call started.

    Attributes:
        number: Of that run among the call's runs, from 0.
    """

    kind: Literal["sub_agent"] = "sub_agent"
    call_id: str
    number: int = 0
    entry: "TaggedEntry"


Entry = (
    Message
    | ToolStart
    | ToolResultPart
    | CallState
    | Identity
    | Offer
    | Handoff
    | Charge
    | BudgetStart
    | Note
    | Queued
    | Retraction
    | SubAgentEntry
)
"""One change to a transcript."""


def entry_kind(entry: Any) -> str:
    """The kind of an entry, or of its JSON. The three oldest kinds have no such field."""
    fields = entry if isinstance(entry, dict) else getattr(entry, "__dict__", {})
    if "kind" in fields:
        return str(fields["kind"])
    return "message" if "role" in fields else "result" if "content" in fields else "start"


TaggedEntry = Annotated[
    Annotated[Message, Tag("message")]
    | Annotated[ToolStart, Tag("start")]
    | Annotated[ToolResultPart, Tag("result")]
    | Annotated[CallState, Tag("call_state")]
    | Annotated[Identity, Tag("identity")]
    | Annotated[Offer, Tag("offer")]
    | Annotated[Handoff, Tag("handoff")]
    | Annotated[Charge, Tag("charge")]
    | Annotated[BudgetStart, Tag("budget_start")]
    | Annotated[Note, Tag("note")]
    | Annotated[Queued, Tag("queued")]
    | Annotated[Retraction, Tag("retraction")]
    | Annotated[SubAgentEntry, Tag("sub_agent")],
    Discriminator(entry_kind),
]
"""`Entry`, as the type of a pydantic field."""


def last_reply_charge(entries: Sequence[Entry]) -> Charge | None:
    """The charge for the last reply that the conversation itself has kept."""
    for entry in reversed(entries):
        if isinstance(entry, Charge) and entry.outcome == "kept" and not entry.sub_agent:
            return entry
    return None


@cache
def _adapter() -> TypeAdapter[Entry]:
    return TypeAdapter(TaggedEntry)


def load_entry(text: str | bytes) -> Entry:
    """The entry whose `model_dump_json()` this is, from this release or an earlier one."""
    try:
        # Pydantic's own parser refuses arguments as deeply nested as a reply may hold.
        saved = json.loads(text)
        entry = _adapter().validate_python(saved)
        if isinstance(entry, Message) and "generated" not in saved:
            return from_version_1(entry)
        return entry
    except ValidationError as error:
        problem = describe(error)
    except (ValueError, RecursionError):
        problem = "it is not valid JSON"
    raise TranscriptError(f"A stored entry is damaged, or from a newer agentloop: {problem}.")
