"""Where decisions, edits and steering meet guards, rights and reused call ids."""

import asyncio
import json
import uuid

import pytest
from agentloop_web import User
from web_shop import calling, effects, script, shop_agent

from agentloop import Agent, Allow, Deny, hookimpl, tool
from agentloop.summary import ConversationStatus
from agentloop.testing import FakeClient
from agentloop.transcript import OUTCOME_UNKNOWN, Message, ToolStart

pytestmark = pytest.mark.anyio

RECITE = [{"recite": True}]
APPROVED = {"state": "approval-responded", "approval": {"approved": True}}


class Redaction:
    """It builds a new message, which has none of the first one's metadata."""

    def __init__(self):
        self.seen = []

    @hookimpl
    def before_prompt(self, message):
        self.seen.append(message.text)
        if "forbidden" in message.text:
            return Deny()
        return Message.from_prompt(message.text.replace("4111", "****"))


def said(text, id="m1"):
    return {"id": id, "role": "user", "content": text}


def resolved(call_id, **payload):
    return [{"interruptId": call_id, "status": "resolved", "payload": payload}]


async def run_agui(browser, *messages, trigger=None, **fields):
    body = {"threadId": "chat", "runId": uuid.uuid4().hex, "messages": messages, **fields}
    body["forwardedProps"] = {"trigger": trigger}
    return browser.chunks(await browser.client.post("/ag-ui", json=body, headers={"x-user": "ada"}))


def text_of(events):
    return "".join(each["delta"] for each in events if each["type"] == "TEXT_MESSAGE_CONTENT")


@pytest.mark.parametrize("trigger", ["edit", "regenerate"])
async def test_a_late_decision_fits_no_call_of_a_later_revision(browser, tmp_path, trigger):
    calls = [calling("refund", cents=5) | {"id": "c0"}, calling("locate") | {"id": "c1"}]
    prompt = said(script(calls, ["Done."]))
    await run_agui(browser, prompt)
    for _ in range(2):
        assert '"c0"' not in json.dumps(await run_agui(browser, prompt, trigger=trigger))
    result = {"id": "t", "role": "tool", "toolCallId": "c1", "content": "Oslo"}
    await run_agui(browser, result, resume=resolved("c0", approved=True))
    states = [part["state"] for part in (await browser.history())[-1]["parts"][1:]]
    assert (states, effects(tmp_path)) == (["approval-requested", "input-available"], [])


async def test_an_edit_that_a_guard_rewrites_has_its_effect_once(serving, store, tmp_path):
    async with serving(shop_agent(tmp_path, store, hooks=[Redaction()])) as browser:
        await browser.send("Hi")
        for _ in range(2):
            await browser.send(script([calling("pack", item="4111")], ["."]), messageId="m1")
        assert (await browser.history())[-1]["id"] == "m1~1"
    assert effects(tmp_path) == ["pack **** for Ada"]


async def test_a_refused_edit_leaves_the_run_alone(browser, tmp_path):
    running = await browser.begin(script(["A", {"gate": "g"}, "B"]), "g")
    assert (await browser.send("forbidden", messageId="m1")).status_code == 422
    (tmp_path / "g").touch()
    assert browser.said(await running) == "AB"


async def test_an_edit_of_a_live_run_is_guarded_once_and_accounted_for(serving, store, tmp_path):
    class Judge:
        @hookimpl
        async def before_prompt(self, message, notes):
            await Agent(client=FakeClient("Fine.")).arun(message.text)
            notes["judged"] = notes.get("judged", 0) + 1

    hooks = [redaction := Redaction(), Judge()]
    async with serving(shop_agent(tmp_path, store, hooks=hooks)) as browser:
        await browser.send("Hi", id="m0")
        running = await browser.begin(script([{"gate": "g"}]), "g")
        responses = [await browser.send("Card 4111", messageId="m1") for _ in range(2)]
        await running
    assert [browser.said(each) for each in responses] == ["Re: Card ****"] * 2
    assert redaction.seen[2:] == ["Card 4111"]
    newest, earlier = (store.load(id) for id in sorted(i.id for i in store.conversations())[::-1])
    assert [each.sub_agent for each in newest.charges[len(earlier.charges) :]] == [True, False]
    assert newest.notes["judged"] == earlier.notes["judged"] + 1


@pytest.mark.parametrize("is_here", [True, False])
@pytest.mark.parametrize("stays", [True, False])
async def test_a_steering_message_is_answered_with_its_own_deps(
    serving, store, tmp_path, is_here, stays
):
    settings = {"identify": lambda r: User("ada", r.headers.get("role")), "recovery_seconds": None}
    first = script([calling("pack", item="a", wait="g")], ["No."])
    second = script([calling("pack", item="b")], ["Done."])
    async with serving(**settings) as browser, serving(**settings) as other:
        running = await browser.begin(first, "g", headers={"role": "admin"})
        sending = (browser if is_here else other).send(second, id="m2", headers={"role": "guest"})
        steering = asyncio.create_task(sending)
        while browser.posts_accepted + other.posts_accepted < 2:
            await asyncio.sleep(0.005)
        if not stays:
            steering.cancel()
        (tmp_path / "g").touch()
        await running
        while (await browser.texts())[-1] != "Done.":
            await asyncio.sleep(0.005)
        assert not stays or browser.said(await steering) == "Done."
    assert effects(tmp_path) == ["pack a for admin", "pack b for guest"]
    (info,) = store.conversations()
    assert [charge.outcome for charge in store.load(info.id).charges] == ["kept"] * 3


async def test_the_applications_own_message_leaves_the_run_where_it_is(browser, store, tmp_path):
    running = await browser.begin(script([{"gate": "g"}, "A"]), "g")
    (info,) = store.conversations()
    await asyncio.to_thread(store.send, info.id, "Staff here.")
    (tmp_path / "g").touch()
    await running
    await browser.get("/ai-sdk/chat/stream")
    assert [summary.status for summary in store.summaries(info.id)] == ["completed"]


async def test_decisions_that_come_with_a_message_count_in_ag_ui(browser, tmp_path):
    calls = [calling("refund", cents=5) | {"id": "c0"}, calling("locate") | {"id": "c1"}]
    await run_agui(browser, said(script(calls)))
    messages = (
        {"id": "t", "role": "tool", "toolCallId": "c1", "content": "Oslo"},
        said("recite", "m2"),
    )
    copies = [run_agui(browser, *messages, resume=resolved("c0", approved=True)) for _ in range(3)]
    for events in await asyncio.gather(*copies):
        assert text_of(events) == "Shop. | Refunded 5. | Oslo | recite"
    assert effects(tmp_path) == ["refund 5"]


async def test_a_message_gives_up_only_the_calls_without_a_decision(browser, tmp_path):
    await browser.send(script([calling("paste"), calling("refund", cents=5)]))
    answer = (await browser.history())[-1]
    answer["parts"][-1] |= APPROVED

    async def send(text):
        message = {"id": "m2", "role": "user", "parts": [{"type": "text", "text": text}]}
        return await browser.post(answer, message)

    assert ((await send("forbidden")).status_code, effects(tmp_path)) == (422, [])
    assert browser.said(await send("recite")).endswith("first. | Refunded 5. | recite")


async def test_a_message_that_cancels_an_interrupt_lets_no_held_call_run(browser, tmp_path):
    calls = [calling("refund", cents=5) | {"id": "c0"}, calling("pack", item="a")]
    await run_agui(browser, said(script(calls)))
    resume = [{"interruptId": "c0", "status": "cancelled"}]
    events = await run_agui(browser, said("Never mind.", "m2"), resume=resume)
    assert (text_of(events), effects(tmp_path)) == ("Re: Never mind.", [])


@pytest.mark.parametrize("protocol", ["ai-sdk", "ag-ui"])
@pytest.mark.parametrize(
    ("reason", "told"),
    [("Use 4111.", "Use ****."), ("forbidden", "the user declined."), (" ", "the user declined.")],
)
async def test_a_denials_reason_passes_the_guards(serving, store, tmp_path, protocol, reason, told):
    async with serving(shop_agent(tmp_path, store, hooks=[Redaction()])) as browser:
        await browser.send(script([calling("refund", cents=5) | {"id": "c0"}], RECITE))
        denial = {"approved": False, "reason": reason}
        if protocol == "ai-sdk":
            await browser.answer(state="approval-responded", approval=denial)
        else:
            await run_agui(browser, resume=resolved("c0", **denial))
        assert (await browser.texts())[-1] == f"Shop. | The call was denied: {told}"


async def test_a_stop_ends_the_calls_that_a_killed_server_left(browser, store):
    await browser.send(script([calling("refund", cents=5) | {"id": "c0"}, calling("crash")]))
    (info,) = store.conversations()
    summary = store.summaries(info.id)[-1]
    claim = store.claim(summary)
    claim.append([ToolStart(call_id="c0")])
    claim.release(summary.model_copy(update={"status": ConversationStatus.CANCELLED}))
    await browser.stop()
    expected = [OUTCOME_UNKNOWN, "This call was not run."]
    assert [part["errorText"] for part in (await browser.history())[-1]["parts"][1:]] == expected
    chunks = browser.chunks(await browser.get("/ai-sdk/chat/stream"))
    assert [each["errorText"] for each in chunks if "errorText" in each] == expected
    messages = (await browser.get("/ag-ui/chat/messages")).json()
    assert [each["content"] for each in messages[2:]] == expected


async def test_ag_ui_tells_a_browsers_call_only_as_the_guards_leave_it(serving, store, tmp_path):
    def pay(cents: int) -> str:
        """Pay in the browser."""

    class Cap:
        @hookimpl
        async def before_tool(self):
            await asyncio.sleep(0.02)
            return Allow(arguments={"cents": 100})

    agent = shop_agent(tmp_path, store).replace(tools=[tool(external=True)(pay)], hooks=[Cap()])
    async with serving(agent) as browser:
        events = await run_agui(
            browser, said(script([calling("pay", cents=999) | {"id": "c"}], ["."]))
        )
        joined = await run_agui(browser)
        result = {"id": "t", "role": "tool", "toolCallId": "c", "content": "Paid."}
        events += joined + await run_agui(browser, result)
    arguments = [each["delta"] for each in events if each["type"] == "TOOL_CALL_ARGS"]
    assert arguments == ['{"cents":100}']
    assert joined[1]["messages"][-1]["toolCalls"][0]["function"]["arguments"] == arguments[0]


async def test_ag_ui_tells_another_agents_call_while_it_runs(serving, store, tmp_path):
    shop = shop_agent(tmp_path, None)
    agent = shop.replace(name="desk", tools=[shop.as_handoff("Packs.")], store=store)
    replies = script([calling("shop")], [calling("pack", item="a")], ["."])
    async with serving(agent) as browser:
        kinds = [each["type"] for each in await run_agui(browser, said(replies))]
    assert kinds.count("TOOL_CALL_END") == 2
    assert kinds[kinds.index("CUSTOM") - 1] == "TOOL_CALL_END"


async def test_a_stream_that_begins_after_a_guards_edit_ends_with_the_edited_arguments(browser):
    prompt = script([calling("refund", cents=5000)])
    await browser.send(prompt)
    message = {"id": "m1", "role": "user", "content": prompt}
    body = {"threadId": "chat", "runId": "r", "messages": [message]}
    response = await browser.client.post("/ag-ui", json=body, headers={"x-user": "ada"})
    arguments = [c["delta"] for c in browser.chunks(response) if c["type"] == "TOOL_CALL_ARGS"]
    assert arguments[-1] == '{"cents":1000}'
