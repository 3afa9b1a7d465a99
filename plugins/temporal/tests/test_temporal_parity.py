"""Each scenario runs in this process and on Temporal, and nothing but the times may differ."""

import asyncio
import threading
import time

import pytest
from agentloop_temporal import workflow
from pydantic import BaseModel, field_validator
from scenes import add, reply

from agentloop import (
    Agent,
    Allow,
    Ask,
    Compaction,
    Deny,
    LoopOptions,
    ModelOptions,
    Result,
    SpendLimit,
    SummaryOptions,
    ToolError,
    Transcript,
    current_call,
    hookimpl,
    tool,
)
from agentloop.errors import AuthError, ContextLengthExceeded, OutputInvalid, RateLimited
from agentloop.provider import StopReason, Usage
from agentloop.retry import Retrying
from agentloop.testing import FakeClient
from agentloop.transcript import (
    HostedToolPart,
    ImagePart,
    Message,
    Origin,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolStart,
)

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


def wipe(dry: bool = True, depth: int = 1) -> str:
    current_call().emit("wiping")
    return f"{dry=} {depth=}"


def unlock(deps: dict) -> None:
    deps["open"] = True


def dawdle() -> None:
    time.sleep(3)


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


class Once:
    """Pauses a call only the first time that it is asked."""

    asked = False

    @hookimpl
    def before_tool(self):
        verdict, self.asked = None if self.asked else Ask(), True
        return verdict


class NoTools:
    @hookimpl
    def prepare_request(self, request):
        return request.model_copy(update={"tools": request.tools[:1]})


class Capped:
    """Judges the arguments as the tool will get them."""

    @hookimpl
    def before_tool(self, call):
        if call.arguments.get("dry") is False or call.arguments.get("a") == 13:
            return Deny(f"Not with {call.arguments}.")
        return Allow(arguments={"a": 9, "b": 0}) if call.arguments.get("a", 0) > 9 else None


class Privacy:
    @hookimpl
    def before_prompt(self, message):
        if "forbidden" in message.text:
            return Deny("Off topic.")
        return Message.from_prompt(message.text.replace("CANARY", "*"))

    @hookimpl
    async def after_response(self, response):
        if "forbidden" in response.text:
            return Deny("Rude.")
        if "CANARY" in response.text:
            return response.model_copy(update={"content": (TextPart(text="*"),)})
        return None

    @hookimpl
    def after_tool(self, result):
        if "forbidden" in result.content:
            return Deny("Private.")
        return result.model_copy(update={"content": result.content.replace("CANARY", "*")})


class AtLeastTen:
    @hookimpl
    def check_output(self, output, deps):
        return Deny(f"{deps} wants more.") if output.cents < 10 else None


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
    def on_tool_progress(self, call, data):
        self.append((call.id, data))

    @hookimpl
    def on_handoff(self, agent, previous):
        self.append((agent, previous))

    @hookimpl
    def on_compaction(self, tokens_before, tokens_after):
        self.append((tokens_before, tokens_after))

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


def delegate(*replies, tools=(), **arguments):
    return Agent(tools, client=FakeClient(*replies), name="helper", **arguments).as_tool("Help.")


def specialist(*replies, tools=(), **arguments):
    agent = Agent(tools, client=FakeClient(*replies, model="other"), name="billing", **arguments)
    return agent.as_handoff("For invoices.")


def imported():
    """A transcript that no run has seen, with a call that is pending."""
    turn = reply(adding("a")).to_message()
    return Transcript(messages=[Message.from_prompt("My CANARY"), turn])


def costly_failure():
    error = slow_down()
    error.usage, error.provider, error.model = Usage(input_tokens=32), "fake", "fake-model"
    return error


async def greeting(deps):
    return f"You help {deps}."


def settle(cents: int) -> Total:
    return Total(cents=cents)


def interrupted():
    transcript = Transcript()
    transcript.add_user_message("Go")
    transcript.apply(reply(adding("a"), adding("b"), call("c", a="x")).to_message())
    transcript.apply(ToolStart(call_id="a"))
    return transcript


def slow_down():
    return RateLimited("Slow down.", status_code=429, retry_after=0.01, request_sent=True)


CUT = reply(adding("cut"), stop=StopReason.MAX_TOKENS)
CAREFUL = tool(add, needs_approval=True)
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
        tools=[CAREFUL],
        then=[{"b": True}, {"a": Deny("Too much."), "c": False}],
    ),
    "a message in place of approval": lambda: scene(
        "completed", adding("a"), "Ok.", tools=[CAREFUL], then=["Forget it"]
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
    "a summary is written once": lambda: scene(
        "completed",
        *(call(c, "repeat", text="x", times=5_000) for c in "abc"),
        ContextLengthExceeded("Too long."),
        "Short.",
        "Shorter.",
        tools=[repeat],
        hooks=[Compaction(summariser=Agent(client=FakeClient("Gist.")))],
        then=["More"],
    ),
    "a pause is remembered": lambda: scene(
        "completed", adding("a"), "5", hooks=[Once()], then=[{}, {"a": True}]
    ),
    "only offered tools run": lambda: scene(
        "completed", call("a", "wipe"), "No.", tools=[add, wipe], hooks=[NoTools()]
    ),
    "guards see converted arguments": lambda: scene(
        "completed",
        *(call("a", "wipe", dry="false"), call("b", "wipe", depth="2"), call("c", a=50, b=1)),
        "Done.",
        tools=[add, wipe],
        hooks=[Capped()],
    ),
    "guards cover sub-agents": lambda: scene(
        "completed",
        call("a", "helper", task="My CANARY"),
        "Done.",
        tools=[delegate(call("a2", a=13, b=1), "Its CANARY", tools=[add])],
        hooks=[Capped(), Privacy()],
    ),
    "failed attempts are charged": lambda: scene(
        "provider_error", costly_failure(), adding("a"), *[costly_failure()] * 3, hooks=[Prices()]
    ),
    "no retry past the limit": lambda: scene(
        "spend_limit", costly_failure(), "Never.", spend_limit=SpendLimit(tokens=30)
    ),
    "a limit across approvals": lambda: scene(
        "spend_limit",
        *map(adding, "abc"),
        tools=[CAREFUL],
        spend_limit=SpendLimit(tokens=30),
        then=[{"a": True}, {"b": True}],
    ),
    "a limit for the conversation": lambda: scene(
        "spend_limit",
        *"123",
        spend_limit=SpendLimit(tokens=30, per="conversation"),
        then=["More", "More"],
    ),
    "a sub-agent pauses the tree": lambda: scene(
        "completed",
        call("a", "helper", task="Add"),
        "Done.",
        tools=[delegate(call("w", "wipe"), adding("b"), "Added.", tools=[CAREFUL, wipe])],
        then=[{}, {"b": Allow(arguments={"a": 1, "b": 1})}],
    ),
    "a sub-agent meets the limit": lambda: scene(
        "completed",
        call("a", "helper", task="Add"),
        "Done.",
        tools=[delegate(adding("b"), adding("c"), "Added.", tools=[add])],
        spend_limit=SpendLimit(tokens=40),
        then=[{}],
    ),
    "a timed-out call is not overlapped": lambda: scene(
        "completed",
        [call("a", "dawdle"), adding("b")],
        "Done.",
        tools=[tool(dawdle, timeout_seconds=0.5, parallel_safe=False), add],
    ),
    "a call follows one that was stopped": lambda: scene(
        "completed",
        [call("a", "stuck"), adding("b")],
        "Done.",
        tools=[tool(stuck, timeout_seconds=2, parallel_safe=False), add],
    ),
    "loop options": lambda: scene(
        "error",
        call("a", "repeat", text="x", times=500),
        "Wrong.",
        tools=[repeat],
        output_type=Total,
        loop_options=LoopOptions(output_corrections=0, max_result_characters=100),
    ),
    "system as a function": lambda: scene("completed", "Hi.", system=greeting, deps="Ada"),
    "a tool is switched on": lambda: scene(
        "completed",
        *(adding("a"), call("b", "unlock"), adding("c"), "Five."),
        tools=[unlock, tool(add, enabled=lambda deps: deps["open"])],
        deps={"open": False},
    ),
    "content guards change": lambda: scene(
        "completed",
        call("a", "repeat", text="CANARY", times=1),
        call("b", "repeat", text="forbidden", times=1),
        *("Your CANARY", "Bye."),
        tools=[repeat],
        hooks=[Privacy()],
        start="My CANARY",
    ),
    "a given transcript is guarded": lambda: scene(
        "completed", "Five.", hooks=[Privacy()], start=imported()
    ),
    "a blocked prompt": lambda: scene(
        "completed", "One.", "Two.", hooks=[Privacy()], then=["forbidden", "Fine"]
    ),
    "a blocked reply": lambda: scene("blocked", "forbidden", hooks=[Privacy(), Prices()]),
    "an edited approval": lambda: scene(
        "completed",
        adding("a"),
        "Done.",
        tools=[CAREFUL],
        then=[{"a": Allow(arguments={"a": "x"})}, {"a": Allow(arguments={"a": "1", "b": 1})}],
    ),
    "external tools": lambda: scene(
        "completed",
        [adding(c) for c in "abc"],
        "Done.",
        tools=[tool(add, external=True)],
        hooks=[Privacy()],
        then=[{"a": Result({"sum": "CANARY"})}, {"b": Result(draw()), "c": Result("No", True)}],
    ),
    "a tool ends the run": lambda: scene(
        "completed", adding("a"), tools=[tool(add, ends_run=True)]
    ),
    "a tool gives the typed output": lambda: scene(
        "completed",
        call("a", "settle", cents=4),
        tools=[tool(settle, ends_run=True)],
        output_type=Total,
    ),
    "a handoff": lambda: scene(
        "completed",
        call("a", "billing"),
        tools=[
            specialist(
                *(call("b", a="13", b=1), adding("c"), "Five.", "Bye."),
                tools=[CAREFUL],
                hooks=[Capped()],
            )
        ],
        then=[{"c": True}, "Thanks"],
    ),
    "check_output": lambda: scene(
        "completed",
        *('{"cents": 2}', '{"cents": 12}'),
        output_type=Total,
        hooks=[AtLeastTen()],
        deps="Ada",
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
            facts = ended.text, ended.output
        except OutputInvalid as error:
            facts = str(error)
    except Exception as error:
        ended, facts = error, [type(error).__name__]
        if facts != ["ZeroDivisionError"]:  # a stranger's error keeps only its name
            fields = (
                "status",
                "calls",
                "status_code",
                "retry_after",
                "attempt_log",
                "retryable",
                "reason",
            )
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
    "name",
    ["stall and warning", "sub-agents spend", "more room", "retries", "compaction", "a handoff"],
)
async def test_continuing_as_new_changes_nothing(fleet, name, monkeypatch):
    # A new execution must get as far as a model call, and turning to each agent takes a step.
    monkeypatch.setattr(workflow, "MAX_EVENTS", 29 if name == "a handoff" else 17)
    ids = {"conversation_id": fleet.queue}
    remote, conversation = await on_temporal(fleet, name, ids)
    assert remote == await in_process(name, ids)
    assert len(await fleet.histories(conversation)) > 1


@pytest.mark.parametrize(
    "name", ["hooks that decide", "retries", "stall and warning", "a sub-agent pauses the tree"]
)
async def test_replaying_at_every_step_fires_no_hook_again(fleet, name):
    ids = {"conversation_id": fleet.queue}
    remote, _ = await on_temporal(fleet, name, ids, max_cached_workflows=0)
    assert remote == await in_process(name, ids)
