"""The entries that bring a stored transcript level with one that is ahead of it."""

from collections.abc import Iterator

from agentloop.transcript._entries import (
    BudgetStart,
    Entry,
    Handoff,
    Note,
    Queued,
    SubAgentEntry,
    ToolStart,
)
from agentloop.transcript._messages import Message, StopReason
from agentloop.transcript._transcript import Transcript


def missing_entries(stored: Transcript, given: Transcript) -> list[Entry] | None:
    """What `given` has and `stored` lacks, or None if its messages are behind or differ.

    What only `stored` knows of the pending calls stands, such as that one has started or waits.
    """
    if (new_messages := _missing_messages(stored, given)) is None:
        return None
    same_turn = not any(isinstance(entry, Message) for entry in new_messages)
    found: list[Entry] = []
    if given.identity and not stored.identity:
        found.append(given.identity)
    found += new_messages
    if given.offer and given.offer != stored.offer and new_messages:
        found.append(given.offer)
    started, states = (stored.started_calls, stored.call_states) if same_turn else ([], {})
    found += [ToolStart(call_id=each) for each in given.started_calls if each not in started]
    found += [state for call_id, state in given.call_states.items() if call_id not in states]
    handoffs = given.handoffs[len(stored.handoffs) :]
    found += [Handoff(after_messages=count, agent=name) for count, name in handoffs]
    for key, value in given.notes.items():
        if key not in stored.notes or (new_messages and stored.notes[key] != value):
            found.append(Note(key=key, value=value))
    known = {message.id for message in (*stored.inbox, *stored.messages)} if given.inbox else ()
    found += [Queued(message=message) for message in given.inbox if message.id not in known]
    return [*found, *_missing_charges(stored, given), *_missing_beneath(stored, given)]


def _missing_messages(stored: Transcript, given: Transcript) -> list[Entry] | None:
    if not given.messages:
        return []
    count = len(stored.messages)
    if count > len(given.messages):
        return None
    rest: list[Entry] = [*given.messages[count:]]
    if not all(map(_same, stored.messages[:-1], given.messages)):
        return None
    if not count or _same(old := stored.messages[-1], new := given.messages[count - 1]):
        return rest
    if old.stop_reason is StopReason.PAUSED and new.content[: len(old.content)] == old.content:
        continued = {"content": new.content[len(old.content) :], "origin": None}
        return [new.model_copy(update=continued), *rest]
    # Half of a batch's results are stored, as after a write that failed.
    pending = {call.id for call in stored.pending_tool_calls()}
    results = [result for result in new.tool_results if result.call_id in pending]
    others = tuple(part for part in new.content if part not in results)
    return [*results, *rest] if old.tool_results and others == old.content else None


def _same(stored: Message, given: Message) -> bool:
    """Compared as JSON where need be, since a tuple in a client's reply is stored as a list."""
    if stored == given:
        return True
    fields = {"role", "content"}
    return stored.model_dump_json(include=fields) == given.model_dump_json(include=fields)


def _missing_charges(stored: Transcript, given: Transcript) -> Iterator[Entry]:
    for number in range(len(stored.charges), len(given.charges) + 1):
        if number == given.budget_start > stored.budget_start:
            yield BudgetStart()
        yield from given.charges[number : number + 1]


def _missing_beneath(stored: Transcript, given: Transcript) -> Iterator[Entry]:
    for call_id, runs in given.sub_agents.items():
        known = stored.sub_agents.get(call_id, [])
        for number, run in enumerate(runs):
            before = known[number] if number < len(known) else Transcript()
            for entry in missing_entries(before, run) or ():
                yield SubAgentEntry(call_id=call_id, number=number, entry=entry)
