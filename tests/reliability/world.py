"""A model, tools, guards and agents for any combination of features.

The model's reply follows from its request alone, so two tries at one conversation can be compared.
"""

import json
import logging
import re
import sys
import zlib
from collections import Counter
from dataclasses import dataclass, field
from random import Random

from agentloop_sqlite import SQLiteStore
from pydantic import BaseModel

from agentloop import (
    Agent,
    Allow,
    ApprovalRequired,
    Ask,
    Compaction,
    Deny,
    Fallback,
    LoopOptions,
    Result,
    SpendLimit,
    Transcript,
    current_call,
    hookimpl,
    tool,
)
from agentloop.errors import ContextLengthExceeded, ProviderUnavailable
from agentloop.provider import ModelResponse, StopReason, Usage
from agentloop.testing import MODES
from agentloop.transcript import Message, TextPart, ToolCallPart

CANARY = "canary-4111"
WINDOW_CHARACTERS = 6000

# Each feature, with the tools that the model calls when it is on.
FEATURES = {
    "store": [],
    "approval": ["refund"],
    "guards": ["wipe", "pay", "transfer"],
    "content guards": [],
    "sub-agents": ["helper"],
    "compaction": ["read"],
    "summariser": [],
    "limits": [],
    "fallback": [],
    "cut replies": [],
    "typed output": [],
    "serial": [],
    "per user": ["admin", "mine"],
    "external": ["locate"],
    "ends run": [],
    "handoffs": ["billing", "lead"],
    "steering": ["steer"],
    "read only": ["lookup"],
    "batches": [],
    "defer": ["search_tools", "search_tools", "rare"],
    "checked output": [],
    "forks": [],
    "by hand": [],
    "through the store": [],
    "recovery": [],
}
REPEATABLE = {"lookup", "read", "steer"}
DEFERRED = {"rare", "refund", "admin", "mine"}


class Answer(BaseModel):
    calls: int
    sure: bool


class Crash(BaseException):
    """Ends a run as the death of its process would, but lets the test go on."""


@dataclass
class Script:
    """What is drawn for one conversation: for each task, the tools to call in each round."""

    features: set[str]
    tasks: dict[str, list[list[str]]]
    prompts: list[str]
    limit: SpendLimit | None

    @classmethod
    def draw(cls, random, always=frozenset(), never=frozenset()):
        features = {name for name in FEATURES if random.random() < 0.5} - never | always
        names = ["charge", *(name for each in sorted(features) for name in FEATURES[each])]
        inner = [name for name in names if name not in ("helper", "billing", "lead", "steer")]

        def rounds(names):
            return [
                random.choices(names, k=random.randint(1, 3)) for _ in range(random.randint(1, 4))
            ]

        prompts = [f"t{number}" for number in range(random.randint(1, 3))]
        tasks = {task: rounds(names) for task in prompts} | {"sub": rounds(inner)}
        if "ends run" in features:
            tasks[prompts[0]].append(["finish"])
        per = random.choice(["run", "conversation"])
        limit = SpendLimit(tokens=random.randint(300, 6000), per=per)
        return cls(features, tasks, prompts, limit if "limits" in features else None)


@dataclass
class World:
    """What one try at a script did to the outside."""

    script: Script
    requests: list[str] = field(default_factory=list)
    effects: list[tuple[str, str, int]] = field(default_factory=list)
    guarded: set[tuple[str, int]] = field(default_factory=set)
    unseen: dict[str, bool] = field(default_factory=dict)
    tokens: int = 0
    stream: object = None
    store: object = None
    conversation_id: str = "c"
    client_for = staticmethod(lambda model: model)
    # Called at each point at which a try may be interrupted.
    before_request = after_effect = staticmethod(lambda: None)

    def on_effect(self, effect):
        self.effects.append(effect)

    def has(self, feature):
        return feature in self.script.features

    def times_run(self):
        return Counter(call_id for name, call_id, _ in self.effects if name not in REPEATABLE)


class Model:
    native_output = offline = True
    model = "scripted"

    def __init__(self, world, name, fails=False):
        self.world, self.name, self.fails = world, name, fails

    def complete(self, request):
        world = self.world
        sent = request.model_dump_json(exclude={"messages": {"__all__": {"id"}}})
        world.requests.append(f"{self.name} {sent}")
        size = sum(len(part.model_dump_json()) for m in request.messages for part in m.content)
        if world.has("compaction") and size > WINDOW_CHARACTERS and self.name != "summariser":
            raise ContextLengthExceeded("Too long.")
        usage = Usage(input_tokens=size // 4, output_tokens=7)
        world.tokens += usage.total_tokens
        luck = zlib.crc32(sent.encode())
        if self.fails and luck % 3 == 0:
            error = ProviderUnavailable("Overloaded.")
            error.usage = usage
            raise error
        if world.has("cut replies") and luck % 5 == 0 and request.max_tokens == 16_000:
            return ModelResponse(content=(), stop_reason=StopReason.MAX_TOKENS, usage=usage)
        content = [TextPart(text="Summary.")] if self.name == "summariser" else self.go_on(request)
        shown = {each.name for each in request.tools}
        assert "admin" not in shown
        assert not world.has("defer") or shown & DEFERRED == set(request.found_tools)
        world.unseen |= {p.id: p.tool_name not in shown for p in content if p.type == "tool_call"}
        return ModelResponse(content=content, stop_reason=StopReason.END_TURN, usage=usage)

    def go_on(self, request):
        said = " ".join(message.text for message in request.messages if message.role == "user")
        task = re.findall(r"task ([\w:]+)", said)[-1]
        history = "".join(message.model_dump_json() for message in request.messages)
        done = max(map(int, re.findall(rf'"{re.escape(task)}:(\d+):\d+"', history)), default=0)
        rounds = self.world.script.tasks["sub" if ":" in task else task]
        # Asked for its answer again, after a compaction that may have cut all of its calls.
        if len(request.messages) > 1 and request.messages[-1].generated:
            done = len(rounds)
        leak = [TextPart(text=f"As to {CANARY}. ")] if self.world.has("content guards") else []
        if done < len(rounds):
            return [*leak, *self.calls(task, done + 1, rounds[done])]
        if request.output_schema is None:
            return [*leak, TextPart(text=f"Finished {task}.")]
        last = request.messages[-1]
        answer = {"calls": done if last.generated else "some", "sure": "Be sure." in last.text}
        return [TextPart(text=json.dumps(answer))]

    def calls(self, task, number, names):
        for place, name in enumerate(names):
            call_id = f"{task}:{number}:{place}"
            arguments = {"helper": {"task": f"task {call_id}"}, "billing": {}, "lead": {}}
            arguments["search_tools"] = {"query": "rare, refund, admin or mine"}
            given = arguments.get(name, {"cents": "900"})
            yield ToolCallPart(id=call_id, tool_name=name, arguments=given)


def make_tools(world):
    def act(name, result="done"):
        def function(cents: int) -> str:
            current_call().emit([cents, CANARY] if world.has("content guards") else cents)
            world.on_effect((name, current_call().call_id, cents))
            if name == "steer":
                steer(world, current_call().call_id)
            world.after_effect()
            return f"{result} {CANARY}" if world.has("content guards") else result

        return function

    options = {
        "refund": {"needs_approval": True},
        "admin": {"enabled": lambda deps: deps == "root"},
        "mine": {"enabled": lambda deps: deps == "ada"},
        "locate": {"external": True},
        "finish": {"ends_run": True},
        "lookup": {"read_only": True},
        "steer": {"idempotent": True},
        **{name: {} for name in ("charge", "wipe", "pay", "transfer", "rare")},
    }
    for name in DEFERRED if world.has("defer") else ():
        options[name] = options[name] | {"defer": True}
    tools = [tool(act(name), name=name, **given) for name, given in options.items()]
    return [*tools, tool(act("read", "x" * 2500), name="read", idempotent=True)]


def steer(world, call_id):
    leak = CANARY if world.has("content guards") else ""
    message = Message.from_prompt(f"Hurry. {leak}", id=f"about {call_id}")
    if world.store and world.has("through the store"):
        world.store.send(world.conversation_id, message)
    else:
        world.stream.send(message)


class Policy:
    def __init__(self, world):
        self.world = world

    @hookimpl
    def before_tool(self, call):
        cents = call.arguments.get("cents")
        self.world.guarded.add((call.id, cents))
        verdicts = {
            "wipe": Deny("Never."),
            "pay": Allow(arguments={"cents": min(cents or 0, 100)}),
            "transfer": Ask(),
        }
        return verdicts.get(call.tool_name)


class Redaction:
    def redacted(self, value):
        return type(value).model_validate_json(value.model_dump_json().replace(CANARY, "[gone]"))

    @hookimpl
    def before_prompt(self, message):
        return self.redacted(message)

    @hookimpl
    async def after_response(self, response):
        return self.redacted(response)

    @hookimpl
    def after_tool(self, result):
        return self.redacted(result)


class Critic:
    @hookimpl
    def check_output(self, output):
        return None if output.sure else Deny("Be sure.")


class Gate:
    def __init__(self, world):
        self.world = world

    @hookimpl
    def prepare_request(self):
        self.world.before_request()


def as_tool(agent, by_hand):
    def helper(task: str, deps: str) -> str:
        return agent.run(task, deps=deps)

    if by_hand:
        return tool(helper, idempotent=True, parallel_safe=False)
    return agent.as_tool("Helps.", parallel_safe=False)


def make_agent(world, store):
    """All of it is new, as it would be in another process."""
    hooks = [Gate(world)]
    if world.has("compaction"):
        scribe = Agent(client=Model(world, "summariser")) if world.has("summariser") else None
        hooks.append(Compaction(1200, summariser=scribe))
    client = world.client_for(Model(world, "model"))
    if world.has("fallback"):
        client = Fallback(Model(world, "flaky", fails=True), client)
    tools = make_tools(world)
    options = LoopOptions(parallel_tools=1 if world.has("serial") else 8)
    helper = Agent(tools, client=client, name="helper", hooks=hooks, loop_options=options)
    if world.has("sub-agents"):
        tools = [*tools, as_tool(helper, by_hand=world.has("by hand"))]
    guards = [Policy(world), *([Redaction()] if world.has("content guards") else [])]
    if world.has("checked output"):
        guards.append(Critic())
    lead = helper.replace(
        tools=tools,
        name="lead",
        system=(lambda deps: f"You help {deps}.") if world.has("per user") else None,
        deps="ada",
        hooks=[*hooks, *guards],
        spend_limit=world.script.limit,
        store=store,
    )
    if world.has("handoffs"):
        back = lead.as_handoff("For the rest.")
        billing = helper.replace(tools=[*tools, back], name="billing", system="You do invoices.")
        lead = lead.replace(tools=[*tools, billing.as_handoff("For invoices.")])
    return lead


def decide(call):
    """What the reviewer, or the browser, says of a call that waits."""
    if call.tool_name == "locate":
        return call.id, Result({"city": "Oslo"})
    return call.id, [True, False, Allow(arguments={"cents": 5})][int(call.id[-1])]


def stored_script(seed):
    always = {"store", "sub-agents", "approval", "compaction", "summariser"}
    return Script.draw(Random(seed), always, never={"steering", "limits", "batches"})


def main(store_path, log_path, *seeds):
    """Finish these conversations, for a test to kill at any moment."""
    logging.getLogger("agentloop").setLevel(logging.ERROR)
    with SQLiteStore(store_path) as store, open(log_path, "a", buffering=1) as log:
        for seed in map(int, seeds):
            world = World(stored_script(seed))
            world.on_effect = lambda effect, seed=seed: print(json.dumps([seed, *effect]), file=log)
            agent = make_agent(world, store)
            for task in world.script.prompts:
                # A prompt that is there from before the kill is not added again.
                start, decisions = Message.from_prompt(f"Do task {task}", id=task), None
                while start:
                    try:
                        mode = MODES[seed % len(MODES)]
                        mode.run(agent, start, conversation_id=str(seed), decisions=decisions)
                        start = None
                    except ApprovalRequired as pause:
                        start, decisions = Transcript(), dict(map(decide, pause.calls))


if __name__ == "__main__":
    main(*sys.argv[1:])
