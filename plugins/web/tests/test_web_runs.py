"""Runs that outlive their request or their server, and requests that race."""

import asyncio

import httpx
import pytest
from agentloop_web import ChatApp, User
from web_shop import calling, effects, script, shop_agent

from agentloop import Agent, LoopOptions, SpendLimit, current_call, tool
from agentloop.testing import FakeClient, call

pytestmark = pytest.mark.anyio

PACK = script([calling("pack", item="a")], ["Packed."])
SLOW = script([calling("pack", item="a")], ["So far", {"gate": "g"}, "."])
REGENERATE = {"trigger": "regenerate-message"}


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


async def leave_unfinished(serving, **settings):
    async with serving(**settings) as browser:
        (await browser.begin(SLOW, "g")).cancel()


async def test_copies_of_a_request_on_two_servers_have_one_effect(
    browser, serving, store, tmp_path
):
    async with serving() as other:

        async def four_times(act):
            responses = await asyncio.gather(*map(act, [browser, other] * 2))
            assert [browser.said(each) for each in responses] == ["Packed."] * 4

        await four_times(lambda each: each.send(PACK))
        await four_times(lambda each: each.send(PACK, messageId="m1~0", **REGENERATE))
        refund = script([calling("refund", cents=5)], ["Packed."])
        await asyncio.gather(*(each.send(refund, messageId="m1") for each in [browser, other] * 2))
        message = (await browser.history())[-1]
        message["parts"][-1] |= {"state": "approval-responded", "approval": {"approved": True}}
        await four_times(lambda each: each.post(message))
    assert effects(tmp_path) == ["pack a for Ada", "pack a for Ada", "refund 5"]
    assert len(store.conversations(correlation_id="ada")) == 3


async def test_a_key_tells_a_repeated_regenerate_from_a_new_one(browser, tmp_path):
    await browser.send(PACK)
    for key in "aabcdefghha":
        await browser.send(PACK, headers={"idempotency-key": key}, **REGENERATE)
    assert len(effects(tmp_path)) == 9
    assert (await browser.history())[-1]["id"] == "m1~8"


async def test_an_edit_stops_the_run_and_keeps_what_was_spent(serving, store, tmp_path):
    limit = SpendLimit(tokens=25, per="conversation")
    async with serving(shop_agent(tmp_path, store, spend_limit=limit)) as browser:
        running = await browser.begin(SLOW, "g")
        assert browser.said(await browser.send("one", messageId="m1")) == "Re: one"
        assert browser.chunks(await running)[-1]["finishReason"] == "interrupted"
        response = await browser.send("two", messageId="m1")
    assert browser.chunks(response)[-1]["errorText"] == "The spending limit was reached."


@pytest.mark.parametrize("is_here", [True, False])
async def test_a_message_that_meets_a_pause_overrules_the_calls(
    browser, serving, tmp_path, is_here
):
    await browser.begin(script([{"gate": "g"}, calling("refund", cents=5)]), "g")
    async with serving() as other:
        steering = asyncio.create_task((browser if is_here else other).send("Leave it.", id="m2"))
        while len(await browser.history()) < 3:
            await asyncio.sleep(0.005)
        (tmp_path / "g").touch()
        assert browser.said(await steering) == "Re: Leave it."
    assert "was not run" in (await browser.history())[1]["parts"][-1]["errorText"]
    assert not effects(tmp_path)


async def test_a_message_that_a_stop_left_unread_can_be_answered(browser):
    await browser.begin(SLOW, "g")
    steering = asyncio.create_task(browser.send("More.", id="m2"))
    while len(await browser.history()) < 3:
        await asyncio.sleep(0.005)
    await browser.stop()
    assert browser.chunks(await steering)[-1]["finishReason"] == "interrupted"
    await browser.send("More.", id="m2", **REGENERATE)
    assert (await browser.texts())[1:] == ["So far", "More.", "Re: More."]


async def test_a_stream_follows_its_run_to_another_server(serving, tmp_path):
    async with serving() as second:
        async with serving() as first:
            (await first.begin(SLOW, "g")).cancel()
            following = asyncio.create_task(second.get("/ai-sdk/chat/stream"))
        (tmp_path / "g").touch()
        assert second.said(await following) == "So far."
    assert effects(tmp_path) == ["pack a for Ada"]


async def test_a_shutdown_cuts_no_tool_short_to_leave_before_the_next(serving, store, tmp_path):
    calls = [calling("pack", item="a", wait="g"), calling("pack", item="b", seconds=0.2)]
    replies = script([*calls, calling("pack", item="c")], ["."])
    agent = shop_agent(tmp_path, store, loop_options=LoopOptions(parallel_tools=2))
    async with serving(agent, shutdown_seconds=60) as browser:
        (await browser.begin(replies, "g")).cancel()
        await until(lambda: len(effects(tmp_path)) == 2)
        (tmp_path / "g").touch()
    (info,) = store.conversations(status="cancelled")
    results = store.load(info.id).messages[-1].tool_results
    assert [result.is_error for result in results] == [False] * len(effects(tmp_path))


@pytest.mark.parametrize("is_handed_off", [False, True])
async def test_a_shutdown_leaves_a_sub_agent_between_its_steps(
    serving, store, tmp_path, is_handed_off
):
    first, second = calling("pack", item="a", wait="g"), calling("pack", item="b")
    replies = [[calling("clerk", task=script([first], [{"gate": "h"}, second], ["."]))], ["Done."]]
    agent = shop_agent(tmp_path, store)
    if is_handed_off:
        agent = agent.replace(name="triage", tools=[agent.as_handoff("Packs.")])
        replies.insert(0, [calling("shop")])
    async with serving(agent, shutdown_seconds=600) as browser:
        (await browser.begin(script(*replies), "g")).cancel()
        (tmp_path / "g").touch()
    (tmp_path / "h").touch()
    async with serving(agent) as browser:
        response = await browser.get("/ai-sdk/chat/stream")
    assert (browser.said(response), "error" in response.text) == ("Done.", False)
    assert effects(tmp_path) == ["pack a for Ada", "pack b for Ada"]


async def test_a_server_that_shuts_down_tells_its_streams(serving):
    async with serving() as browser:
        running = await browser.begin(SLOW, "g")
    assert "Connect again" in browser.chunks(await running)[-1]["errorText"]


@pytest.mark.parametrize(
    ("deps", "deps_for", "is_taken_up"),
    [("Ada", str.upper, True), (None, None, True), ("Ada", None, False)],
)
async def test_a_run_is_never_taken_up_without_its_deps(
    serving, store, tmp_path, deps, deps_for, is_taken_up
):
    replies = script([{"gate": "g"}, calling("pack", item="a")], ["."])
    async with serving(identify=lambda request: User("ada", deps)) as browser:
        (await browser.begin(replies, "g")).cancel()
    async with serving(identify=lambda request: User("later"), recovery_seconds=None) as browser:
        (await browser.begin(script([{"gate": "h"}, "."]), "h")).cancel()
    (tmp_path / "g").touch()
    (tmp_path / "h").touch()
    async with serving(deps_for=deps_for) as browser:
        await until(lambda: len(store.conversations(status="completed")) == 1 + is_taken_up)
        await asyncio.sleep(0.05)
        assert len(effects(tmp_path)) == is_taken_up
        await browser.get("/ai-sdk/chat/stream")
    assert effects(tmp_path) == [f"pack a for {'ADA' if deps_for else deps}"]


async def test_an_app_whose_lifespan_nobody_runs_takes_runs_up_too(serving, store, tmp_path):
    await leave_unfinished(serving)
    (tmp_path / "g").touch()
    app = ChatApp(shop_agent(tmp_path, store), identify=lambda request: None, deps_for=str.title)
    await httpx.ASGITransport(app).handle_async_request(httpx.Request("GET", "http://127.0.0.1/"))
    await until(lambda: store.conversations(status="completed"))
    async with app.lifespan():
        assert effects(tmp_path) == ["pack a for Ada"]


async def test_a_stop_holds_for_a_run_that_no_server_has(serving, store, tmp_path):
    await leave_unfinished(serving)
    (tmp_path / "g").touch()
    async with serving(recovery_seconds=None) as browser:
        assert (await browser.stop()).status_code == 204
    async with serving(deps_for=str.title) as browser:
        response = await browser.get("/ai-sdk/chat/stream")
    assert browser.chunks(response)[-1]["finishReason"] == "interrupted"
    assert store.summaries(store.conversations()[0].id)[-1].iterations == 0


async def test_a_message_that_is_refused_does_not_undo_a_stop(browser, tmp_path):
    running = await browser.begin(script([{"gate": "g"}, calling("pack", item="a")], ["."]), "g")
    await browser.stop()
    await running
    (tmp_path / "g").touch()
    assert (await browser.send("forbidden", id="m2")).status_code == 422
    response = await browser.get("/ai-sdk/chat/stream")
    assert browser.chunks(response)[-1]["finishReason"] == "interrupted"
    assert not effects(tmp_path)


async def test_a_chat_that_cannot_be_resumed_is_tried_ever_more_rarely(serving, store, monkeypatch):
    await leave_unfinished(serving)
    await until(lambda: store.conversations(status="cancelled"))
    searches, tries, conversations = [], [], store.conversations

    def counting(**filters):
        if filters.get("status") == "interrupted":
            searches.append(filters)
        return conversations(**filters)

    async def deps_for(owner):
        tries.append(len(searches))
        raise LookupError(owner)

    monkeypatch.setattr(store, "conversations", counting)
    async with serving(deps_for=deps_for, recovery_seconds=0.001):
        await until(lambda: len(tries) >= 4)
    assert tries[:4] == [1, 2, 4, 8]


@pytest.mark.parametrize("deleted", [(0, 1, 2), (1,), (2,)])
async def test_a_chat_outlives_its_earlier_revisions(browser, store, deleted):
    for words in "abcd":
        await browser.send(words, messageId="m1")
    oldest_first = store.conversations()[::-1]
    for revision in deleted:
        store.delete(oldest_first[revision].id)
    assert await browser.texts() == ["d", "Re: d"]


async def test_a_chat_whose_id_begins_with_anothers_is_apart(browser):
    for chat in "chat", "chat.1":
        message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": chat}]}
        await browser.post(message, id=chat)
    assert await browser.texts() == ["chat", "Re: chat"]


async def test_a_paused_turn_and_its_continuation_are_one_step(browser):
    first = {"once": "paused", "then": ["Searching. ", {"stop": "paused"}]}
    response = await browser.send(script([first, "Found."]))
    assert browser.said(response) == (await browser.texts())[1] == "Searching. Found.Found."
    assert sum(chunk["type"] == "start-step" for chunk in browser.chunks(response)) == 1


@pytest.mark.parametrize(
    ("stop", "reason"), [("max_tokens", "length"), ("refusal", "content-filter")]
)
async def test_the_finish_reason_is_the_runs(browser, stop, reason):
    response = await browser.send(script(["No", {"stop": stop}]))
    assert browser.chunks(response)[-1] == {"type": "finish", "finishReason": reason}


async def test_a_handoff_odd_progress_and_a_tool_that_ends_the_run(serving, store):
    @tool(ends_run=True)
    def close_ticket():
        """Close it."""
        for progress in (object(), "\ud800", float("nan")):
            current_call().emit(progress)
        return "Closed."

    client = FakeClient(call("billing"), call("close_ticket"))
    billing = Agent([close_ticket], client=client, name="billing")
    agent = Agent([billing.as_handoff("Invoices.")], client=client, store=store)
    async with serving(agent) as browser:
        chunks = browser.chunks(await browser.send("Hi"))
    assert [each["output"] for each in chunks if "output" in each][1:] == [None, "Closed."]
    assert chunks[-1]["finishReason"] == "stop"


async def test_a_quiet_stream_is_kept_open(browser, tmp_path, monkeypatch):
    for module in ("runs", "http"):
        monkeypatch.setattr(f"agentloop_web.{module}.HEARTBEAT_SECONDS", 0.01)
    response = await browser.send(script([{"sleep": 0.1}, "Late."]))
    assert ": waiting\n\n" in response.text
