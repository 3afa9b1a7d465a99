"""Builds each request from the plan and the transcript alone, so every process builds the same."""

from agentloop.loop._plan import Plan
from agentloop.provider import TOOL_SEARCH, ModelRequest, ModelResponse, OutputSchema
from agentloop.record import Json
from agentloop.transcript import Message, Offer, Part, Transcript

MAX_OUTPUT_TOKENS = 64_000


class RequestBuilder:
    """The requests of one run. It makes each message ready to send only once."""

    def __init__(self, transcript: Transcript, output_schema: OutputSchema | None = None) -> None:
        self._transcript, self._output_schema = transcript, output_schema
        self._seen: list[Message] = []
        self._sendable: list[Message] = []
        self._longest = 0
        self._found_at: dict[str, int] = {}

    def build(self, plan: Plan) -> ModelRequest:
        """The next request, before any hook has seen it."""
        template = plan.template
        changes: Json = {
            "messages": self._messages(plan.options.max_result_characters),
            "max_tokens": allowance(template.max_tokens, self._transcript),
            "output_schema": self._output_schema,
            "found_tools": tuple(self._found_at),
        }
        if template.tool_choice == "required" and _called_since_prompt(self._transcript):
            changes["tool_choice"] = None  # or the model could never answer
        return template.model_copy(update=changes)

    def _messages(self, longest: int) -> tuple[Message, ...]:
        messages, seen = self._transcript.messages, self._seen
        # A transcript changes only at its end.
        same = min(len(seen), len(messages)) if longest == self._longest else 0
        while same and seen[same - 1] is not messages[same - 1]:
            same -= 1
        seen[same:] = fresh = messages[same:]
        self._sendable[same:] = [with_results_cut(message, longest) for message in fresh]
        self._longest = longest
        self._found_at = {name: place for name, place in self._found_at.items() if place < same}
        for place, message in enumerate(fresh, same):
            for name in message.found_tools:
                self._found_at.setdefault(name, place)
        return tuple(self._sendable)


def offer_of(
    request: ModelRequest, response: ModelResponse, plan: Plan, agent: str | None
) -> Offer:
    """What a reply may call. That includes the tools that its provider found while writing it."""
    names, unseen = [each.name for each in request.tools], response.searchable_tools
    if unseen is None:
        unseen = tuple(each.name for each in request.tools if each.deferred)
    else:
        names = [name for name in names if name != TOOL_SEARCH]
    unfound = set(unseen).difference(request.found_tools, response.found_tools)
    return Offer(
        agent=agent,
        tools=tuple(name for name in names if name not in unfound),
        deferred=tuple(name for name in names if name in unfound),
        max_tokens=plan.template.max_tokens,
    )


def allowance(usual: int | None, transcript: Transcript) -> int | None:
    """`max_tokens`, doubled for each reply that it has cut off since one was kept."""
    tokens, charges = usual, transcript.charges
    for number in reversed(range(transcript.budget_start, len(charges))):
        if (charge := charges[number]).sub_agent:
            continue
        if charge.outcome == "kept" or tokens is None or tokens >= MAX_OUTPUT_TOKENS:
            break
        if charge.outcome == "cut":
            tokens = min(2 * tokens, MAX_OUTPUT_TOKENS)
    return tokens


def _called_since_prompt(transcript: Transcript) -> bool:
    for message in reversed(transcript.messages):
        if message.role == "user" and not message.generated:
            return bool(message.tool_results)
    return False


def with_results_cut(message: Message, longest: int) -> Message:
    """A message as it is sent: a longer result keeps its head and its tail, and says so."""
    parts: list[Part] = []
    for place, part in enumerate(message.content):
        if part.type == "tool_result" and (length := len(part.content)) > longest:
            tail = longest // 2
            mark = f"\n[Cut: {length - longest} of {length} characters are left out here.]\n"
            text = part.content[: longest - tail] + mark + part.content[length - tail :]
            parts = parts or list(message.content)
            parts[place] = part.model_copy(update={"content": text})
    return message.model_copy(update={"content": tuple(parts)}) if parts else message
