"""The loop's scenarios. Each runs sync and async, plain and streamed."""

import asyncio
import contextvars
import gc
import threading
import weakref

import pytest
from agentloop_openai.testing import chat_reply
from scenes import Summaries, add, chat_agent, reply, results

from agentloop import Agent, ModelOptions, ToolError, Transcript, current_call, events, tool
from agentloop.errors import (
    AgentLoopError,
    ConfigurationError,
    LoopBudgetExceeded,
    ProviderError,
    RateLimited,
    TranscriptError,
)
from agentloop.provider import StopReason
from agentloop.retry import Retrying
from agentloop.testing import FakeClient, call
from agentloop.transcript import HostedToolPart, Origin, ThinkingPart, ToolCallPart


@pytest.fixture
def release():
    """Blocks tools until the test is over."""
    event = threading.Event()
    yield event
    event.set()


def test_a_tool_round_ends_in_an_answer(mode):
    client = FakeClient(call("add", a=2, b=3), "Five.")
    result = mode.run(Agent([add], client=client, system="Be brief."), "2+3?")
    assert result.text == "Five."
    assert [m.role for m in result.transcript.messages] == ["user", "assistant"] * 2
    assert client.requests[1].messages[-1].tool_results[0].content == "5"
    assert client.requests[1].system == "Be brief."
    assert (result.summary.iterations, result.summary.tool_calls) == (2, {"add": 1})


def test_streams_tell_the_whole_run_in_order(mode):
    seen = []
    mode.run(Agent([add], client=FakeClient(call("add", a=1, b=1), "Two.")), events=seen)
    turn = [events.RequestPrepared, events.ResponseReceived]
    whole = [events.ConversationStarted, turn[0], events.ToolCallDelta, turn[1]]
    whole += [events.ToolStarted, events.ToolFinished]
    whole += [turn[0], events.TextDelta, turn[1], events.ConversationEnded]
    assert [type(event) for event in seen] == (whole if mode.streamed else [])


def test_a_transcript_is_extended_in_place(mode):
    agent, transcript = Agent(client=FakeClient("One.", "Two.")), Transcript()
    for prompt in ("First?", "Second?"):
        transcript.add_user_message(prompt)
        assert mode.run(agent, transcript).transcript is transcript
    assert [m.text for m in transcript.messages] == ["First?", "One.", "Second?", "Two."]


def test_a_finished_transcript_is_not_sent_again(mode):
    agent = Agent(client=FakeClient(reply("No.", stop=StopReason.REFUSAL)))
    again = mode.run(agent, mode.run(agent).transcript)
    assert (again.text, again.summary.status, again.summary.iterations) == ("No.", "refused", 0)


def test_an_empty_transcript_or_prompt_is_refused(mode):
    for start in (Transcript(), " \n"):
        with pytest.raises(TranscriptError, match="empty"):
            mode.run(Agent(client=FakeClient()), start)


def test_calls_run_side_by_side_eight_at_most_and_keep_their_order(mode):
    barrier, lock, running, most = threading.Barrier(8, timeout=10), threading.Lock(), set(), []

    def meet(n: int) -> int:
        with lock:
            running.add(n)
            most.append(len(running))
        barrier.wait()
        with lock:
            running.remove(n)
        return n

    client = FakeClient([call("meet", n=n) for n in range(16)], "Done.")
    result = mode.run(Agent([meet], client=client))
    assert [r.content for r in results(result.transcript)] == [str(n) for n in range(16)]
    assert max(most) == 8


def test_a_tool_that_is_not_parallel_safe_runs_alone(mode):
    log = []

    async def step(name: str) -> None:
        log.append(f"+{name}")
        await asyncio.sleep(0.01)
        log.append(f"-{name}")

    alone = tool(step, name="alone", parallel_safe=False)
    calls = [call("step", name="a"), call("alone", name="b"), call("step", name="c")]
    mode.run(Agent([step, alone], client=FakeClient(calls, "Done.")))
    assert log == ["+a", "-a", "+b", "-b", "+c", "-c"]


def test_sync_and_async_tools_see_the_callers_context_and_stay_off_its_loop(mode):
    user = contextvars.ContextVar("user")
    user.set("ada")

    def blocking() -> str:
        with pytest.raises(RuntimeError):
            asyncio.get_running_loop()
        return user.get()

    async def awaiting() -> str:
        await asyncio.sleep(0)
        return user.get()

    decorated = tool(lambda: awaiting(), name="decorated")
    client = FakeClient([call("blocking"), call("awaiting"), call("decorated")], "Done.")
    result = mode.run(Agent([blocking, awaiting, decorated], client=client))
    assert [r.content for r in results(result.transcript)] == ["ada"] * 3


def test_deps_are_injected_hidden_and_set_per_run(mode):
    def whose(deps: str) -> str:
        return deps

    client = FakeClient(call("whose"), "A", [call("whose"), call("whose", deps="forged")], "B")
    agent = Agent([whose], client=client, deps="agent's")
    assert results(mode.run(agent).transcript)[0].content == "agent's"
    honest, forged = results(mode.run(agent, deps="run's").transcript)
    assert (honest.content, forged.is_error) == ("run's", True)
    assert client.requests[0].tools[0].parameters["properties"] == {}
    with pytest.raises(ConfigurationError, match="whose takes deps"):
        mode.run(Agent([whose], client=client))


def test_the_model_sees_a_tool_errors_text_but_only_the_class_of_others(mode, caplog):
    def polite() -> None:
        raise ToolError("No such order.")

    def rude() -> None:
        raise KeyError("postgres://private")

    client = FakeClient([call("polite"), call("rude")], "Sorry.")
    result = mode.run(Agent([polite, rude], client=client))
    first, second = results(result.transcript)
    assert (first.content, first.is_error, second.is_error) == ("No such order.", True, True)
    assert "KeyError" in second.content
    assert "private" not in result.transcript.model_dump_json()
    assert caplog.records[0].exc_info[0] is KeyError
    assert result.summary.tool_errors == {"polite": 1, "rude": 1}


def test_invented_tool_names_share_one_key(mode):
    result = mode.run(Agent([add], client=FakeClient([call("secret_a"), call("secret_b")], "Oh.")))
    assert "The tools are: add" in results(result.transcript)[0].content
    assert result.summary.tool_calls == result.summary.tool_errors == {"(unknown)": 2}


def test_a_tool_that_times_out_is_told_so_and_the_run_goes_on(mode, release):
    scopes = []

    @tool(timeout_seconds=0.1)
    def stuck() -> None:
        scopes.append(current_call())
        release.wait()

    result = mode.run(Agent([stuck], client=FakeClient(wanted := call("stuck"), "Moved on.")))
    assert result.text == "Moved on."
    assert "may still be running" in results(result.transcript)[0].content
    assert (scopes[0].call_id, scopes[0].cancelled) == (wanted.id, True)


def test_a_long_result_is_sent_cut_and_kept_whole(mode):
    client = FakeClient(call("dump"), call("dump"), "Read.")
    result = mode.run(
        Agent([tool(lambda: "x" * 125_000 + "z" * 125_000, name="dump")], client=client)
    )
    assert [len(r.content) for r in results(result.transcript)] == [250_000] * 2
    for sent in results(client.requests[2]):
        assert sent.content.startswith("x" * 100_000 + "\n[Cut: 50000 of 250000")
        assert sent.content.endswith("]\n" + "z" * 100_000)
        assert len(sent.content) < 200_100


def test_blank_and_repeated_call_ids_are_replaced(mode):
    def with_id(call_id):
        return ToolCallPart(id=call_id, tool_name="add", arguments={"a": 1, "b": 1})

    client = FakeClient([with_id(""), with_id("x"), with_id("x")], with_id("x"), "Done.")
    ids = [r.call_id for r in results(mode.run(Agent([add], client=client)).transcript)]
    assert len(set(ids)) == 4
    assert "" not in ids


@pytest.mark.parametrize("cut", [[call("add", a=1)], [], [ThinkingPart(text="Hmm")]])
def test_a_cut_off_reply_is_counted_discarded_and_asked_again_with_more_room(mode, cut):
    client = FakeClient(reply(*cut, stop=StopReason.MAX_TOKENS), "Whole.")
    result = mode.run(Agent([add], client=client, max_tokens=100))
    assert [request.max_tokens for request in client.requests] == [100, 200]
    assert [m.text for m in result.transcript.messages] == ["Hello", "Whole."]
    assert (result.summary.usage.output_tokens, result.summary.tool_calls) == (10, {})


def test_the_allowance_stops_growing_at_64000(mode):
    client = FakeClient(*[reply("Let me", call("add"), stop=StopReason.MAX_TOKENS)] * 3)
    seen = []
    with pytest.raises(LoopBudgetExceeded) as caught:
        mode.run(Agent([add], client=client, max_tokens=20_000), events=seen)
    assert [request.max_tokens for request in client.requests] == [20_000, 40_000, 64_000]
    assert caught.value.summary.status == "token_limit"
    assert seen.count(events.DeltasDiscarded()) == (3 if mode.streamed else 0)


def test_a_paused_turn_is_continued_and_ends_as_one_message(mode):
    def origin(item):
        return Origin(provider="fake", api="a", model="m", raw=[item])

    paused = reply(HostedToolPart(kind="web_search"), stop=StopReason.PAUSED, origin=origin(1))
    client = FakeClient(paused, reply("Found.", origin=origin(2)))
    _, answer = mode.run(Agent(client=client)).transcript.messages
    assert [m.role for m in client.requests[1].messages] == ["user", "assistant"]
    assert [part.type for part in answer.content] == ["hosted_tool", "text"]
    assert answer.intact_origin().raw == [1, 2]


def test_an_error_stop_is_a_provider_error_whose_tokens_count(mode):
    with pytest.raises(ProviderError) as caught:
        mode.run(Agent(client=FakeClient(reply("Half", stop=StopReason.ERROR))))
    summary = caught.value.summary
    assert (summary.status, summary.usage.output_tokens) == ("provider_error", 5)
    assert [(each.phase, each.count) for each in summary.failed_attempts] == [("body", 1)]
    assert len(caught.value.transcript.messages) == 1


def test_a_forced_tool_choice_ends_with_the_first_call(mode):
    client = FakeClient(call("add", a=1, b=1), "Two.")
    mode.run(Agent([add], client=client, model_options=ModelOptions(tool_choice="required")))
    assert [request.tool_choice for request in client.requests] == ["required", None]


def test_a_run_that_used_its_iterations_can_be_resumed(mode):
    agent = Agent([add], client=FakeClient(call("add", a=1, b=1), "Two."), max_iterations=1)
    with pytest.raises(LoopBudgetExceeded) as caught:
        mode.run(agent)
    saved = caught.value.transcript.model_dump_json()
    resumed = mode.run(agent, Transcript.model_validate_json(saved))
    assert (resumed.text, resumed.summary.tool_calls) == ("Two.", {})


def test_the_deadline_holds_inside_a_model_call(mode, release):
    client = FakeClient(lambda request: release.wait())
    with pytest.raises(LoopBudgetExceeded) as caught:
        mode.run(Agent(client=client, deadline_seconds=0.1))
    assert caught.value.summary.status == "deadline_exceeded"


def test_a_retry_that_would_pass_the_deadline_fails_at_once(mode):
    client = Retrying(FakeClient(RateLimited("Slow down.", retry_after=100)))
    with pytest.raises(RateLimited) as caught:
        mode.run(Agent(client=client, deadline_seconds=50))
    assert caught.value.summary.retry_wait_seconds == 0


def test_after_a_deadline_each_call_is_finished_unknown_or_pending(mode, release):
    ran = []

    def work(name: str) -> str:
        ran.append(name)
        if name != "quick" and ran.count(name) == 1 and name != "later":
            release.wait()
        return "done"

    tools = [work, tool(work, name="safe", idempotent=True)]
    tools.append(tool(work, name="last", parallel_safe=False))
    calls = [call("work", name="quick"), call("work", name="slow"), call("safe", name="again")]
    client = FakeClient([*calls, call("last", name="later")], "Over.")
    with pytest.raises(LoopBudgetExceeded) as caught:
        mode.run(Agent(tools, client=client, deadline_seconds=0.5))
    transcript = Transcript.model_validate_json(caught.value.transcript.model_dump_json())
    assert [c.tool_name for c in transcript.pending_tool_calls()] == ["safe", "last"]
    assert caught.value.summary.tool_seconds > 0

    quick, slow, again, later = results(
        mode.run(Agent(tools, client=client), transcript).transcript
    )
    assert sorted(ran) == ["again", "again", "later", "quick", "slow"]
    assert [quick.content, again.content, later.content] == ["done"] * 3
    assert "outcome is unknown" in slow.content


@pytest.mark.parametrize(
    ("error", "status"), [(KeyboardInterrupt, "cancelled"), (ZeroDivisionError, "error")]
)
def test_any_exception_passes_through_with_one_summary(mode, error, status):
    summaries = Summaries()
    with pytest.raises(error) as caught:
        mode.run(Agent(client=FakeClient(error()), hooks=[summaries]))
    assert [(s.status, s.error_type) for s in summaries] == [(status, error.__name__)]
    assert caught.value.transcript.messages[0].text == "Hello"


def test_cancelling_a_task_keeps_the_finished_result_and_stops_the_other_tool():
    async def scenario():
        finished, stopped, summaries = asyncio.Event(), asyncio.Event(), Summaries()

        async def slow() -> None:
            try:
                await asyncio.Event().wait()
            finally:
                stopped.set()

        async def quick() -> str:
            finished.set()
            return "kept"

        transcript = Transcript()
        transcript.add_user_message("Go")
        client = FakeClient([call("slow"), call("quick")])
        agent = Agent([slow, quick], client=client, hooks=[summaries])
        task = asyncio.create_task(agent.aconverse(transcript))
        await finished.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await stopped.wait()
        assert [(r.is_error, r.content[:4]) for r in results(transcript)] == [
            (True, "This"),
            (False, "kept"),
        ]
        assert [summary.status for summary in summaries] == ["cancelled"]

    asyncio.run(scenario())


def test_leaving_a_stream_before_a_tool_starts_leaves_the_call_pending():
    summaries = Summaries()
    agent = Agent([add], client=FakeClient(call("add", a=1, b=1), "Two."), hooks=[summaries])
    with agent.stream("1+1?") as stream:
        next(event for event in stream if isinstance(event, events.ToolStarted))
    assert summaries == [stream.summary]
    assert stream.summary.status == "cancelled"
    with pytest.raises(AgentLoopError, match="no result"):
        _ = stream.result
    assert results(agent.converse(stream.transcript))[0].content == "2"


def test_a_sync_run_works_inside_a_running_loop_and_inside_an_async_tool():
    async def leaf() -> str:
        return "leaf"

    async def middle() -> str:
        return Agent([leaf], client=FakeClient(call("leaf"), "Inner.")).run("Go")

    async def main():
        agent = Agent([middle], client=FakeClient(call("middle"), "Outer."), deadline_seconds=20)
        return agent.run_result("Go")

    assert results(asyncio.run(main()).transcript)[0].content == "Inner."


def test_each_way_to_run_returns_what_its_name_says():
    agent, transcript = Agent(client=FakeClient(*"abcdef")), Transcript()

    def asked():
        transcript.add_user_message("Next?")
        return transcript

    assert (agent.run("Go"), asyncio.run(agent.arun("Go"))) == ("a", "b")
    assert agent.converse(asked()) is asyncio.run(agent.aconverse(asked())) is transcript
    assert agent.converse_result(asked()).text == "e"
    assert asyncio.run(agent.aconverse_result(asked())).text == "f"


def test_a_tool_that_awaits_a_cancelled_task_fails_alone(mode):
    async def orphaned() -> None:
        child = asyncio.ensure_future(asyncio.sleep(60))
        child.cancel()
        await child

    result = mode.run(Agent([orphaned], client=FakeClient(call("orphaned"), "Went on.")))
    assert (result.text, result.summary.tool_errors) == ("Went on.", {"orphaned": 1})


def test_a_stream_that_is_never_read_is_a_cancelled_run():
    agent = Agent(client=(client := FakeClient("Later.")))
    with agent.stream("Hello") as stream:
        pass
    assert (stream.summary.status, client.requests) == ("cancelled", [])
    assert agent.converse_result(stream.transcript).text == "Later."


def test_a_finished_run_is_freed_without_the_cycle_collector(mode, server):
    class Deps:
        pass

    server.add(chat_reply(call("add", a=1, b=2)), chat_reply("3"))
    alive = weakref.ref(deps := Deps())
    gc.disable()
    try:
        with chat_agent(server, [add]) as agent:
            assert mode.run(agent, deps=deps).text == "3"
        del deps
        assert alive() is None
    finally:
        gc.enable()
