"""Steering a live run, deps by key, and what guards keep out of the history."""

import asyncio
from dataclasses import fields

import pytest
from agentloop_temporal import Conversations, RunCancelled
from agentloop_temporal.records import RunCounts
from pydantic import BaseModel, model_validator
from scenes import add, results
from temporalio import worker

from agentloop import Agent, ApprovalRequired, Deny, Result, Transcript, hookimpl, tool
from agentloop.errors import Blocked, ConfigurationError, ConversationBusy
from agentloop.loop import Tally
from agentloop.testing import FakeClient, call
from agentloop.transcript import Message, TextPart

pytestmark = [pytest.mark.temporal, pytest.mark.timeout(360)]


class Gate:
    """A tool that runs until it is opened."""

    def __init__(self):
        self.reached, self.opened = asyncio.Event(), asyncio.Event()

    async def wait(self) -> str:
        self.reached.set()
        await self.opened.wait()
        return "done"


class Privacy:
    @hookimpl
    def before_prompt(self, message):
        if "forbidden" in message.text:
            return Deny("Off topic.")
        return Message.from_prompt(message.text.replace("CANARY", "*"))

    @hookimpl
    def after_response(self, response):
        if "CANARY" in response.text:
            return response.model_copy(update={"content": (TextPart(text="*"),)})
        return None

    @hookimpl
    def after_tool(self, result):
        return result.model_copy(update={"content": result.content.replace("CANARY", "*")})


def leak() -> str:
    return "A CANARY"


async def test_a_message_steers_a_run_as_it_does_in_process(fleet):
    def prepared():
        gate, client = Gate(), FakeClient(first, "Over.")
        return gate, client, Agent([gate.wait], client=client, name="a", hooks=[Privacy()])

    async def steer(gate, send):
        await gate.reached.wait()
        with pytest.raises(Blocked) as caught:
            await send("forbidden")
        assert caught.value.reason == "Off topic."
        for _ in range(2):
            await send(Message.from_prompt("Hurry, CANARY", id="once"))
        gate.opened.set()

    first = call("wait")
    gate, local_client, agent = prepared()
    async with agent.astream("Go") as stream:
        steering = asyncio.create_task(steer(gate, stream.asend))
        async for _ in stream:
            pass
    await steering

    gate, client, agent = prepared()
    async with fleet.serving(agent) as conversations:
        await steer(gate, (conversation := await conversations.start("a", "Go")).send)
        result = await conversation.result()
    assert result.transcript.messages == stream.result.transcript.messages
    assert client.requests == local_client.requests
    assert (client.requests[1].messages[-1].text, result.summary.steering_messages) == (
        "Hurry, *",
        1,
    )


async def test_a_run_does_not_end_with_a_message_unread(fleet):
    gate, client = Gate(), FakeClient("One.", "Two.")

    async def acomplete(request):
        await gate.wait()
        return client.complete(request)

    client.acomplete = acomplete
    async with fleet.serving(Agent(client=client, name="a")) as conversations:
        conversation = await conversations.start("a", "Go")
        await gate.reached.wait()
        await conversation.send("And more")
        assert [each.text for each in (await conversation.transcript()).inbox] == ["And more"]
        gate.opened.set()
        result = await conversation.result()
    assert [each.text for each in result.transcript.messages] == ["Go", "One.", "And more", "Two."]


async def test_a_cancelled_sub_agent_goes_on_where_it_was(fleet):
    gate, inner = Gate(), FakeClient(call("add", a=1, b=1), call("wait"), "Helped.")
    helper = Agent([add, tool(gate.wait, idempotent=True)], client=inner, name="helper")
    client = FakeClient(call("helper", task="Help"), "Done.")
    async with fleet.serving(Agent([helper.as_tool("Help.")], client=client, name="a")) as started:
        conversation = await started.start("a", "Go")
        await gate.reached.wait()
        await conversation.cancel()
        with pytest.raises(RunCancelled) as caught:
            await conversation.result()
        assert caught.value.summary.spent.tokens == 45
        gate.opened.set()
        await conversation.resume()
        result = await conversation.result()
    assert [each.content for each in results(result.transcript)] == ["Helped."]
    assert (len(inner.requests), result.transcript.usage.total_tokens) == (3, 75)


class NoHeartbeats(worker.Interceptor):
    """Loses each heartbeat on its way, as a broken network would."""

    def intercept_activity(self, next):
        class Outbound(worker.ActivityOutboundInterceptor):
            def heartbeat(self, *details):
                return None

        class Inbound(worker.ActivityInboundInterceptor):
            def init(self, outbound):
                super().init(Outbound(outbound))

        return Inbound(next)


async def test_a_sub_agent_that_was_taken_for_lost_goes_no_further(fleet):
    tries, overtaken, charges = [], asyncio.Event(), []

    async def look_up() -> None:
        tries.append(len(tries))
        if len(tries) == 1:
            await overtaken.wait()

    async def charge() -> None:
        charges.append(len(tries))
        overtaken.set()

    def script(request):
        return [call("look_up"), call("charge"), "Helped."][len(request.messages) // 2]

    inner = FakeClient(*[script] * 6)
    helper = Agent([tool(look_up, idempotent=True), charge], client=inner, name="helper")
    client = FakeClient(call("helper", task="Help"), "Done.")
    agent = Agent([helper.as_tool("Help.")], client=client, name="a")
    options = {"lost_after_seconds": 4, "interceptors": [NoHeartbeats()]}
    async with fleet.serving(agent, **options) as conversations:  # leaving waits for both tries
        result = await (await conversations.start("a", "Go")).result()
    assert (result.text, len(tries), charges, len(inner.requests)) == ("Done.", 2, [2], 3)


async def test_what_a_guard_removes_is_nowhere_in_the_history(fleet):
    gate, external = Gate(), call("add", a=1, b=1)
    helper = Agent([leak], client=FakeClient(call("leak"), "Its CANARY"), name="helper")
    client = FakeClient(
        [call("leak"), call("helper", task="Help"), call("wait")], external, "A CANARY", "Bye."
    )
    tools = [leak, gate.wait, helper.as_tool("Help."), tool(add, external=True)]
    async with fleet.serving(Agent(tools, client=client, name="a", hooks=[Privacy()])):
        conversations = Conversations(fleet.client, task_queue=fleet.queue, guards=[Privacy()])
        given = Transcript(messages=[Message.from_prompt("First CANARY")])
        conversation = await conversations.start("a", given)
        await gate.reached.wait()
        await conversation.send("Steering CANARY")
        with pytest.raises(Blocked):
            await conversation.send("forbidden CANARY")
        gate.opened.set()
        with pytest.raises(ApprovalRequired):
            await conversation.result()
        await conversation.resume({external.id: Result("External CANARY")})
        await conversation.result()
        await conversation.send("Last CANARY")
        assert (await conversation.result()).text == "Bye."
    stored = await fleet.stored(conversation)
    assert all(f"{word} *".encode() in stored for word in ("First", "Steering", "External", "Last"))
    assert b"CANARY" not in stored


async def test_a_prompt_that_only_a_worker_guards_is_in_the_history_alone(fleet, caplog):
    client = FakeClient("Hi.")
    async with fleet.serving(Agent(client=client, name="a", hooks=[Privacy()])) as conversations:
        result = await (await conversations.start("a", "My CANARY")).result()
    assert "CANARY" not in f"{result.transcript.model_dump_json()}{client.requests}{caplog.text}"
    assert "already in Temporal's history" in caplog.text


async def test_a_clients_guard_cannot_ask_for_what_only_a_run_has(fleet):
    class Curious:
        @hookimpl
        def before_prompt(self, transcript):
            return None

    await fleet.connect()
    with pytest.raises(ConfigurationError, match="cannot ask for transcript"):
        Conversations(fleet.client, task_queue=fleet.queue, guards=[Curious()])


USERS = {"7": "secret-ada", "8": "secret-bob"}


async def test_each_run_gets_the_deps_of_its_key(fleet):
    async def find(key):
        return USERS.get(key)

    def initial(deps: str) -> str:
        return deps[7]

    gate = Gate()
    client = FakeClient(
        *(step for _ in range(3) for step in (call("initial"), "Ok.")), call("wait")
    )
    agent = Agent([initial, gate.wait], client=client, name="a", system=lambda deps: deps)
    async with fleet.serving(agent, deps=find) as conversations:
        await (conversation := await conversations.start("a", "Go", deps_key="7")).result()
        for key in (None, "8"):
            await conversation.send("Again", deps_key=key)
            result = await conversation.result()
        assert [each.content for each in results(result.transcript)] == ["a", "a", "b"]
        assert client.requests[-1].system == "secret-bob"

        await conversation.send("Wait")
        await gate.reached.wait()
        with pytest.raises(ConversationBusy):
            await conversation.send("As someone else", deps_key="7")
        await conversation.cancel()
        with pytest.raises(RunCancelled):
            await conversation.result()
        for key, reason in ("9", "no deps for the key '9'"), (None, "takes deps"):
            with pytest.raises(ConfigurationError, match=reason):
                await (await conversations.start("a", "Go", deps_key=key)).result()
    assert b"secret" not in await fleet.stored(conversation)


async def test_a_prompt_that_no_run_could_take_is_guarded_by_the_next(fleet):
    client = FakeClient("Hi.")
    agent = Agent(client=client, name="a", hooks=[Privacy()])
    async with fleet.serving(agent, deps=USERS.get) as conversations:
        conversation = await conversations.start("a", "My CANARY", deps_key="9")
        with pytest.raises(ConfigurationError):
            await conversation.result()
        await conversation.resume(deps_key="7")
        await conversation.result()
    assert [message.text for message in client.requests[0].messages] == ["My *"]


async def test_deps_are_the_context_of_an_output_types_validators(fleet):
    class Owner(BaseModel):
        name: str

        @model_validator(mode="after")
        def is_the_user(self, info):
            if self.name not in info.context:
                raise ValueError("someone else")
            return self

    agent = Agent(client=FakeClient('{"name": "bob"}', '{"name": "ada"}'), name="a")
    async with fleet.serving(agent, deps=USERS.get, output_types=[Owner]):
        conversations = Conversations(fleet.client, task_queue=fleet.queue, deps=USERS.get)
        conversation = await conversations.start("a", "Who?", output_type=Owner, deps_key="7")
        assert (await conversation.result()).output.name == "ada"


def test_every_count_of_a_run_is_carried_into_a_new_execution():
    of_the_agent = {"options"}
    of_a_call_under_way = {
        *("attempt_began", "call_began", "attempts_begun", "attempts_failed"),
        *("tools_timed_until", "calls_running"),
    }
    counted = {field.name for field in fields(Tally)} - of_the_agent - of_a_call_under_way
    assert counted == set(RunCounts.model_fields)
