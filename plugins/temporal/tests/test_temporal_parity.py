"""Each scenario runs in this process and on Temporal, and nothing but the times may differ."""

import asyncio
import threading

import pytest
from agentloop_temporal import workflow
from pydantic import BaseModel, field_validator
from scenes import add, reply

from agentloop import (
    Agent,
    Ask,
    Compaction,
    Deny,
    ModelOptions,
    SpendLimit,
    SummaryOptions,
    ToolError,
    Transcript,
    current_call,
    hookimpl,
    tool,
)
from agentloop.errors import AuthError, ContextLengthExceeded, OutputInvalid, RateLimited
from agentloop.provider import StopReason
from agentloop.retry import Retrying
from agentloop.testing import FakeClient
from agentloop.transcript import HostedToolPart, ImagePart, Origin, ThinkingPart, ToolCallPart

pytestmark = [pytest.mark.temporal, pytest.mark.timeout(360)]


def call(call_id, name="add", **arguments):
    return ToolCallPart(id=call_id, tool_name=name, arguments=arguments)


def adding(call_id):
    return call(call_id, a=2, b=3)


def origin(item):
    return Origin(provider="fake", api="a", model="m", raw=[item])


def polite() -> None:
    raise ToolError("No such order.")


def rude() -> None:
    raise KeyError("private")


def whose(deps: str) -> list[str]:
    return [deps, current_call().call_id, current_call().context.agent_name]


def draw() -> ImagePart:
    return ImagePart.from_bytes(b"\x89PNG", "image/png")


def repeat(text: str, times: int) -> str:
    return text * times


@tool(timeout_seconds=0.5)
async def stuck() -> None:
    await asyncio.Event().wait()


async def endless() -> None:
    await asyncio.Event().wait()


class Total(BaseModel):
    cents: int

    @field_validator("cents")
    @classmethod
    def even(cls, cents):
        if cents % 2:
            raise ValueError("must be even")
        return cents


class Rules:
    @hookimpl
    def prepare_request(self, request):
        return request.model_copy(update={"system": f"{len(request.messages)} messages"})

    @hookimpl
    async def before_tool(self, call):
        return {"no": Deny("Not today."), "ask": Ask()}.get(call.id)


class Broken:
    @hookimpl
    def prepare_request(self):
        raise ZeroDivisionError


class Prices:
    @hookimpl
    def estimate_cost(self, usage):
        return usage.total_tokens / 16


class Heard(list):
    """Keeps what the watching hooks hear, apart from times."""

    @hookimpl
    def on_conversation_start(self, context):
        self.append(context)

    @hookimpl
    async def on_request(self, request):
        self.append(request)

    @hookimpl
    def on_retry(self, attempt, error):
        self.append((attempt, repr(error), error.status_code))

    @hookimpl
    def on_response(self, response, discarded, estimated_cost_usd):
        self.append((response, discarded, estimated_cost_usd))

    @hookimpl
    def on_model_error(self, error):
        self.append(type(error).__name__)

    @hookimpl
    def on_tool_start(self, call):
        self.append(call)

    @hookimpl
    def on_tool_end(self, call, result):
        self.append((call, result))

    @hookimpl
    def on_stall(self, tool_name, count):
        self.append((tool_name, count))

    @hookimpl
    def on_budget_warning(self, kind, used, limit):
        self.append((kind, used, limit) if kind == "iterations" else kind)

    @hookimpl
    def on_conversation_end(self, summary):
        self.append(timeless(summary.model_dump()))


def scene(status, *replies, tools=(add,), then=(), output_type=None, start="Go", **arguments):
    """`status` is that of the last run. `then` holds later prompts, and decisions."""
    return status, replies, tools, [start, *then], output_type, arguments


def helper():
    client = FakeClient(*["Helped."] * 2)
    return Agent(client=client, name="helper").as_tool("Help.", parallel_safe=False)


def interrupted():
    transcript = Transcript(started_calls=["a"])
    transcript.add_user_message("Go")
    transcript.apply(reply(adding("a"), adding("b"), call("c", a="x")).to_message())
    return transcript


def slow_down():
    return RateLimited("Slow down.", status_code=429, retry_after=0.01, request_sent=True)


CUT = reply(adding("cut"), stop=StopReason.MAX_TOKENS)
ONE_BY_ONE = tool(add, parallel_safe=False)
SCENES = {
    "a tool round": lambda: scene("completed", adding("a"), "Five.", system="Be brief."),
    "several messages": lambda: scene("completed", "One.", adding("a"), "Two.", then=["More", {}]),
    "deferred tools": lambda: scene(
        "completed",
        adding("too early"),
        call("s", "search_tools", query="add"),
        adding("a"),
        "Five.",
        [HostedToolPart(kind="tool_search", found_tools=("polite",)), call("p", "polite")],
        "No such order.",
        tools=[tool(add, defer=True), tool(polite, defer=True)],
        then=["More"],
    ),
    "calls in order": lambda: scene(
        "completed", [adding(c) for c in "abc"], "Done.", tools=[ONE_BY_ONE]
    ),
    "bad calls": lambda: scene(
        "completed",
        [call("a", a="twenty", b=1), call("b", "invented")],
        ToolCallPart(id="c", tool_name="add", unparsed="{"),
        call("d", "polite"),
        call("e", "rude"),
        "Sorry.",
        tools=[add, polite, rude],
    ),
    "deps and scope": lambda: scene(
        "completed", call("a", "whose"), "Ok.", tools=[whose], deps="x"
    ),
    "media and odd text": lambda: scene(
        "completed",
        call("a", "draw"),
        call("b", "repeat", text="é\u2028\n\r🙂", times=60_000),
        "Seen.",
        tools=[draw, repeat],
        start=["Look\u0085", draw()],
    ),
    "a tool's timeout": lambda: scene("completed", call("a", "stuck"), "On.", tools=[stuck]),
    "refused": lambda: scene("refused", reply("No.", stop=StopReason.REFUSAL), output_type=Total),
    "truncated": lambda: scene("truncated", reply("Half", stop=StopReason.MAX_TOKENS)),
    "more room": lambda: scene("completed", adding("a"), CUT, CUT, "Whole.", max_tokens=100),
    "token limit": lambda: scene("token_limit", CUT, CUT, CUT, max_tokens=20_000),
    "paused": lambda: scene(
        "completed",
        reply(HostedToolPart(kind="search"), '{"ce', stop=StopReason.PAUSED, origin=origin(1)),
        reply(ThinkingPart(text="Hm"), 'nts": 2}', origin=origin(2)),
        output_type=Total,
    ),
    "forced choice": lambda: scene(
        "completed", adding("a"), "Five.", model_options=ModelOptions(tool_choice="required")
    ),
    "limit and resume": lambda: scene("completed", adding("a"), "5", max_iterations=1, then=[{}]),
    "stall and warning": lambda: scene(
        "iteration_limit",
        *map(adding, "abc"),
        max_iterations=3,
        summary_options=SummaryOptions(timeline=True, stall_threshold=2, warn_at=(0.5,)),
    ),
    "retries": lambda: scene("completed", slow_down(), slow_down(), adding("a"), slow_down(), "5"),
    "retries run out": lambda: scene("provider_error", slow_down(), slow_down(), slow_down()),
    "no retry": lambda: scene("provider_error", AuthError("Bad key.", status_code=401)),
    "an error stop": lambda: scene("provider_error", *[reply("Half", stop=StopReason.ERROR)] * 3),
    "a client's bug": lambda: scene("error", ZeroDivisionError()),
    "a hook's bug": lambda: scene("error", hooks=[Broken()]),
    "deadline in a tool": lambda: scene(
        "deadline_exceeded", call("a", "endless"), tools=[endless], deadline_seconds=3
    ),
    "deadline in a model call": lambda: scene(
        "deadline_exceeded", lambda _: threading.Event().wait(20), deadline_seconds=3, attempts=1
    ),
    "hooks that decide": lambda: scene(
        "completed", [adding("no"), adding("ask")], "5", hooks=[Rules()], then=[{"ask": True}]
    ),
    "approval in parts": lambda: scene(
        "completed",
        [adding(c) for c in "abc"],
        "Done.",
        tools=[tool(add, needs_approval=True)],
        then=[{"b": True}, {"a": Deny("Too much."), "c": False}],
    ),
    "a message in place of approval": lambda: scene(
        "completed", adding("a"), "Ok.", tools=[tool(add, needs_approval=True)], then=["Forget it"]
    ),
    "an interrupted transcript": lambda: scene("completed", "Ok.", start=interrupted()),
    "output corrected": lambda: scene(
        "completed", '{"cents": 3}', '```json\n{"cents": 4}\n```', output_type=Total
    ),
    "output never fits": lambda: scene("error", "a", "b", "c", output_type=Total),
    "output by schema": lambda: scene(
        "completed", "{}", '{"a": 1}', output_type={"type": "object", "required": ["a"]}
    ),
    "sub-agents spend": lambda: scene(
        "spend_limit",
        *(call(c, "helper", task="Help") for c in "ab"),
        tools=[helper()],
        hooks=[Prices()],
        spend_limit=SpendLimit(usd=3.5),
    ),
    "no price": lambda: scene("error", spend_limit=SpendLimit(usd=1), then=[{}]),
    "compaction": lambda: scene(
        "completed",
        *(call(c, "repeat", text="x", times=5_000) for c in "abc"),
        ContextLengthExceeded("Too long."),
        "Short.",
        tools=[repeat],
        hooks=[Compaction()],
    ),
}


def timeless(value):
    if isinstance(value, dict):
        return {k: timeless(v) for k, v in value.items() if "seconds" not in k}
    return [timeless(item) for item in value] if isinstance(value, list | tuple) else value


async def ending(awaitable):
    """All that a caller can see of how a run ended."""
    try:
        ended = await awaitable
        try:
            facts = ended.output
        except OutputInvalid as error:
            facts = str(error)
    except Exception as error:
        ended, facts = error, [type(error).__name__]
        if facts != ["ZeroDivisionError"]:  # a stranger's error keeps only its name
            fields = ("status", "calls", "status_code", "retry_after", "attempt_log", "retryable")
            facts += [type(error), str(error), *(getattr(error, name, None) for name in fields)]
    transcript = ended.transcript.model_copy(deep=True)
    name_sub_agents(transcript)
    return facts, transcript, timeless(ended.summary.model_dump())


def name_sub_agents(transcript):
    """Their conversations have random ids."""
    for call_id, runs in transcript.sub_agents.items():
        for run in runs:
            run.identity = run.identity.model_copy(update={"conversation_id": call_id})
            name_sub_agents(run)


def prepared(name):
    status, replies, tools, inputs, output_type, arguments = SCENES[name]()
    client, heard = FakeClient(*replies), Heard()
    arguments = {"summary_options": SummaryOptions(timeline=True), **arguments}
    arguments["hooks"] = [heard, *arguments.get("hooks", ())]
    retrying = Retrying(client, arguments.pop("attempts", 3), first_wait_seconds=0)
    agent = Agent(tools, client=retrying, name="agent", **arguments)
    return status, agent, inputs, output_type, (client.requests, heard)


async def in_process(name, ids):
    status, agent, (start, *later), output_type, seen = prepared(name)
    endings = [await ending(agent.arun_result(start, output_type=output_type, **ids))]
    for given in later:
        transcript, decisions = endings[-1][1].model_copy(deep=True), given
        if isinstance(given, str):
            transcript.add_user_message(given)
            decisions = None
        run = agent.arun_result(transcript, output_type=output_type, decisions=decisions, **ids)
        endings.append(await ending(run))
    assert endings[-1][2]["status"] == status
    return endings, seen


async def on_temporal(fleet, name, ids, **options):
    _, agent, (start, *later), output_type, seen = prepared(name)
    async with fleet.serving(agent, output_types=[Total], **options) as conversations:
        conversation = await conversations.start("agent", start, output_type=output_type, **ids)
        endings = [await ending(conversation.result())]
        for given in later:
            await (conversation.send if isinstance(given, str) else conversation.resume)(given)
            endings.append(await ending(conversation.result()))
    return (endings, seen), conversation


@pytest.mark.parametrize("name", SCENES)
async def test_a_scenario_goes_as_it_does_in_process(fleet, name):
    ids = {"conversation_id": fleet.queue, "correlation_id": "batch", "parent_id": "parent"}
    remote, _ = await on_temporal(fleet, name, ids)
    assert remote == await in_process(name, ids)


@pytest.mark.parametrize(
    "name", ["stall and warning", "sub-agents spend", "more room", "retries", "compaction"]
)
async def test_continuing_as_new_changes_nothing(fleet, name, monkeypatch):
    monkeypatch.setattr(workflow, "MAX_EVENTS", 17)
    ids = {"conversation_id": fleet.queue}
    remote, conversation = await on_temporal(fleet, name, ids)
    assert remote == await in_process(name, ids)
    assert len(await fleet.histories(conversation)) > 1


@pytest.mark.parametrize("name", ["hooks that decide", "retries", "stall and warning"])
async def test_replaying_at_every_step_fires_no_hook_again(fleet, name):
    ids = {"conversation_id": fleet.queue}
    remote, _ = await on_temporal(fleet, name, ids, max_cached_workflows=0)
    assert remote == await in_process(name, ids)
