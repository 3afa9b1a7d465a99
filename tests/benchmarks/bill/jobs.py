"""The jobs that every library is given. This file needs only the standard library."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

KEY = "not-a-key"
MODELS = {"anthropic": "claude-sonnet-5-6", "openai": "gpt-6.2-sol"}
ANSWER = "That is done."
MAX_ROUNDS = 100
CHARACTERS_PER_TOKEN = 4
SECONDS_TO_WRITE_A_CALL = 0.4

THINGS = ["invoice", "order", "ticket", "user", "team", "file", "event", "note", "plan", "device"]
AREAS = [
    "sales",
    "support",
    "billing",
    "legal",
    "travel",
    "payroll",
    "store",
    "fleet",
    "lab",
    "press",
]


def prose(tokens: int, topic: str) -> str:
    sentence = f"This is one more thing to know about {topic}. "
    return (sentence * tokens)[: tokens * CHARACTERS_PER_TOKEN].strip()


SYSTEM = prose(3000, "the house rules")


def tool_name(number: int) -> str:
    verb = "find" if number < 100 else "count"
    return f"{verb}_{AREAS[number // 10 % 10]}_{THINGS[number % 10]}"


def make_tool(number: int, seconds: float) -> Callable[..., Awaitable[str]]:
    """A function from which each library writes its own schema, of about 190 tokens."""

    async def function(key: str, fields: list[str], limit: int, archived: bool) -> str:
        await asyncio.sleep(seconds)
        return prose(500, key)

    function.__name__ = function.__qualname__ = name = tool_name(number)
    arguments = [
        f"    {each}: {prose(18, each)}" for each in ("key", "fields", "limit", "archived")
    ]
    function.__doc__ = "\n".join([prose(45, name.replace("_", " ")), "", "Args:", *arguments])
    return function


@dataclass(frozen=True)
class Job:
    """Some conversations.

    Attributes:
        rounds: In each turn, the numbers of the tools that each reply calls.
        seconds: How long each tool takes. With these, the job is timed and not billed.
        per_user: Each conversation's system prompt has an ending of its own.
        needs: What a library must have in order to take part.
    """

    title: str
    tool_count: int = 0
    rounds: list[list[int]] = field(default_factory=list)
    conversations: int = 1
    turns: int = 1
    prompt_tokens: int = 350
    seconds: tuple[float, ...] = ()
    per_user: bool = False
    needs: frozenset[str] = frozenset()

    def cache_tunings(self) -> list[str]:
        """Caching only the tools and the system prompt pays where no request follows another."""
        return ["cache"] if self.rounds else ["cache", "prefix only"]

    def tools(self) -> list[Callable[..., Awaitable[str]]]:
        seconds = self.seconds or [0] * self.tool_count
        return [make_tool(number, seconds[number]) for number in range(self.tool_count)]

    def system(self, conversation: int) -> str:
        return SYSTEM + (f"\nYou help customer {conversation}." if self.per_user else "")

    def prompts(self, conversation: int) -> list[str]:
        tasks = range(conversation * self.turns, (conversation + 1) * self.turns)
        return [f"[task {task}] {prose(self.prompt_tokens, 'it')}" for task in tasks]


JOBS = {
    "long": Job("60 rounds, 10 tools", 10, [[n % 10] for n in range(60)], prompt_tokens=20),
    "one-shot": Job("200 one-shot prompts", conversations=200),
    "batch": Job("The same in a batch", conversations=200, needs=frozenset({"batch"})),
    "many-tools": Job(
        "10 rounds, 5 of 200 tools", 200, [[n // 2 * 37] for n in range(10)], prompt_tokens=20
    ),
    "compaction": Job(
        "80 turns with compaction", 10, [[0]], turns=80, needs=frozenset({"compaction"})
    ),
    "new-servers": Job(
        "The same, each turn on a new server",
        10,
        [[0]],
        turns=80,
        needs=frozenset({"compaction", "new servers"}),
    ),
    "slow-calls": Job(
        "Two replies of four slow calls, in seconds",
        4,
        [[0, 1, 2, 3]] * 2,
        seconds=(1.2, 0.8, 0.4, 0.05),
    ),
    # Nothing in agentloop was tuned to these two.
    "per-user": Job(
        "30 chats of 4 turns, each with its own system prompt",
        10,
        [[1, 2, 3]],
        conversations=30,
        turns=4,
        prompt_tokens=40,
        per_user=True,
    ),
    "documents": Job(
        "100 long documents, 20 tools that none needs", 20, conversations=100, prompt_tokens=4000
    ),
}
