"""What shapes one run: deps, tools that are off, external or final, typed results, and forks."""

import json
import threading

import pytest
from agentloop_sqlite import SQLiteStore
from pydantic import BaseModel, field_validator
from scenes import add, hook, pause, reply, results, saved

from agentloop import (
    Agent,
    Allow,
    Deny,
    LoopOptions,
    Result,
    SpendLimit,
    current_call,
    events,
    tool,
)
from agentloop.client import Client
from agentloop.errors import (
    ConfigurationError,
    LoopBudgetExceeded,
    OutputInvalid,
    ProviderUnavailable,
)
from agentloop.provider import StopReason, Usage
from agentloop.retry import Retrying
from agentloop.testing import MODES, FakeClient, call
from agentloop.transcript import Message

STREAMED = pytest.mark.parametrize("mode", [mode for mode in MODES if mode.streamed], ids=str)


class Film(BaseModel):
    title: str
    year: int = 0


class Scripted(Client):
    """Yields each attempt's steps. A function among them is called in its place."""

    name = model = "scripted"
    offline = True

    def __init__(self, *attempts):
        self.attempts = list(attempts)

    async def exchange(self, request, call):
        for step in self.attempts.pop(0):
            if isinstance(step, Exception):
                raise step
            if callable(step):
                await call.waiter.run(step)
            else:
                yield step


def test_the_system_prompt_and_the_tools_follow_the_deps(mode):
    asked = []

    async def system(deps):
        asked.append(deps)
        return f"You help {deps}."

    tools = [
        tool(add, enabled=lambda deps: deps == "root"),
        tool(add, name="odd", enabled=lambda deps: 1 / 0),
    ]
    for user, names, answer in ("root", ["add"], "2"), ("ada", [], "The tools are: none."):
        client = FakeClient(call("add", a=1, b=1), "Done.")
        transcript = mode.run(Agent(tools, client=client, system=system), deps=user).transcript
        assert [each.name for each in client.requests[0].tools] == names
        assert {request.system for request in client.requests} == {f"You help {user}."}
        assert results(transcript)[0].content.endswith(answer)
    assert asked == ["root", "ada"]


def test_a_tool_that_is_switched_off_while_its_call_waits_does_not_run(mode):
    wanted = call("add", a=1, b=1)
    agent = Agent(
        [tool(add, needs_approval=True, enabled=bool)], client=FakeClient(wanted, "Done.")
    )
    transcript = pause(mode, agent, deps=True).transcript
    mode.run(agent, transcript, deps=False, decisions={wanted.id: True})
    assert results(transcript)[0].is_error


def test_a_source_of_tools_is_asked_in_each_turn(mode):
    class Source(list):
        def current_tools(self):
            return self

    source = Source([tool(lambda: source.append(add), name="unlock")])
    client = FakeClient(call("unlock"), call("add", a=1, b=1), "Done.")
    assert results(mode.run(Agent([source], client=client)).transcript)[1].content == "2"


def test_a_copy_differs_only_in_what_it_was_given(mode):
    seen, client = [], FakeClient("One.")
    agent = Agent(
        [add], client=client, system="Brief.", hooks=[hook(on_request=lambda: seen.append(1))]
    )
    mode.run(agent.replace(max_tokens=9))
    (request,) = client.requests
    assert (request.system, request.max_tokens, len(request.tools), seen) == ("Brief.", 9, 1, [1])
    assert agent.plan.template.max_tokens == 16_000


def test_a_parameter_that_is_only_named_deps_is_not_given_the_wrong_thing():
    def install(deps: list[str]) -> None: ...

    with pytest.raises(ConfigurationError, match="another name"):
        Agent([install], client=FakeClient(), deps=object()).run("Go")


def test_an_external_tool_waits_for_its_result(mode):
    def locate(precision: int) -> str:
        raise AssertionError

    wanted = call("locate", precision="2")
    guard = hook(
        after_tool=lambda result: result.model_copy(update={"content": result.content.upper()})
    )
    agent = Agent([tool(locate, external=True)], client=FakeClient(wanted, "Done."), hooks=[guard])
    paused = pause(mode, agent)
    transcript = saved(paused.transcript)
    assert paused.calls[0].arguments == {"precision": 2}
    assert pause(mode, agent, transcript).calls == paused.calls
    mode.run(agent, transcript, decisions={wanted.id: Result({"city": "Oslo"})})
    assert results(transcript)[0].content == '{"CITY":"OSLO"}'


def test_nobody_can_supply_the_result_of_one_of_our_tools(mode):
    wanted = call("add", a=1, b=1)
    agent = Agent([tool(add, needs_approval=True)], client=FakeClient(wanted))
    with pytest.raises(ConfigurationError, match="waits for no result"):
        mode.run(agent, pause(mode, agent).transcript, decisions={wanted.id: Result(3)})


def test_a_tool_ends_the_run_only_by_succeeding(mode):
    def choose(title: str) -> Film:
        return Film(title=title)

    client = FakeClient(
        call("choose"), [call("choose", title="Up"), call("add", a=1, b=1)], "More."
    )
    agent = Agent([tool(choose, ends_run=True), add], client=client)
    result = mode.run(agent)
    assert (result.output, result.summary.iterations) == (Film(title="Up"), 2)
    assert mode.run(agent, saved(result.transcript)).output == result.output
    result.transcript.add_user_message("And?")
    assert mode.run(agent, result.transcript).text == "More."


def test_a_tool_that_exits_has_failed(mode):
    def leave() -> None:
        raise SystemExit(0)

    transcript = mode.run(Agent([leave], client=FakeClient(call("leave"), "Done."))).transcript
    assert results(transcript)[0].content == "The tool failed with SystemExit."


def test_a_users_exception_keeps_its_own_summary(mode):
    error = RuntimeError()
    error.summary = "mine"
    with pytest.raises(RuntimeError):
        mode.run(Agent(client=FakeClient(error)))
    assert vars(error) == {"summary": "mine"}


def test_nothing_runs_beside_a_call_that_must_be_alone_even_after_its_timeout(mode):
    over, ran = threading.Event(), []
    stuck = tool(lambda: over.wait(20), name="stuck", parallel_safe=False, timeout_seconds=0.05)
    note = tool(lambda: ran.append(1), name="note")
    client = FakeClient([call("stuck"), call("note")], call("note"), "Done.")
    transcript = mode.run(Agent([stuck, note], client=client)).transcript
    over.set()
    assert (ran, ["not run" in r.content for r in results(transcript)]) == ([], [False, True, True])


def test_a_truncated_answer_is_asked_for_again_only_with_more_room(mode):
    agent = Agent(
        client=FakeClient(reply("Hal", stop=StopReason.MAX_TOKENS), "Hallo."), max_tokens=5
    )
    transcript = saved(mode.run(agent).transcript)
    assert mode.run(agent, transcript).summary.status == "truncated"
    assert mode.run(agent.replace(max_tokens=50), transcript).text == "Hallo."
    assert (len(transcript.messages), transcript.usage.total_tokens) == (2, 30)


def test_a_limit_holds_across_approvals_and_retries_and_if_asked_across_prompts(mode):
    calls = [call("add", a=1, b=1) for _ in range(3)]
    agent = Agent(
        [tool(add, needs_approval=True)],
        client=FakeClient(*calls),
        spend_limit=SpendLimit(tokens=30),
    )
    transcript = saved(pause(mode, agent).transcript)
    pause(mode, agent, transcript, decisions={calls[0].id: True})
    with pytest.raises(LoopBudgetExceeded, match="30 tokens"):
        mode.run(agent, saved(transcript), decisions={calls[1].id: True})
    transcript.add_user_message("Something else.")
    with pytest.raises(LoopBudgetExceeded, match="The conversation has spent"):
        mode.run(
            agent.replace(spend_limit=SpendLimit(tokens=30, per="conversation")), saved(transcript)
        )
    pause(mode, agent, transcript)

    error = ProviderUnavailable("Down.")
    error.usage, flaky = Usage(input_tokens=40), FakeClient(error, "Never.")
    with pytest.raises(LoopBudgetExceeded) as caught:
        mode.run(agent.replace(client=Retrying(flaky, first_wait_seconds=0.001)))
    assert (caught.value.summary.usage.total_tokens, len(flaky.requests)) == (40, 1)


def test_a_typed_answer_is_checked_with_the_deps_and_taken_back_if_refused(mode):
    class Known(Film):
        @field_validator("title")
        @classmethod
        def in_stock(cls, title, info):
            assert title in info.context
            return title

    answers = [json.dumps({"title": title}) for title in ("Jaws", "Up", "Heat")]
    check = hook(check_output=lambda output: Deny("Too short.") if len(output.title) < 3 else None)
    agent, seen = Agent(client=FakeClient(*answers * 2), hooks=[check], deps=["Up", "Heat"]), []
    result = mode.run(agent, output_type=Known, events=seen)
    assert result.output.title == "Heat"
    assert [m.written_by_user for m in result.transcript.messages[::2]] == [True, False, False]
    assert seen.count(events.DeltasDiscarded()) == 2 * mode.streamed
    with pytest.raises(OutputInvalid, match="Too short"):
        mode.run(agent.replace(loop_options=LoopOptions(output_corrections=1)), output_type=Known)


@STREAMED
@pytest.mark.parametrize("count", [3, 3000])
def test_a_partial_answer_grows_to_the_whole_in_linear_work(mode, count):
    whole, seen = [f"item {number}" for number in range(count)], []
    text = json.dumps({"value": whole})
    deltas = [events.TextDelta(text[start : start + 4]) for start in range(0, len(text), 4)]
    mode.run(Agent(client=Scripted([*deltas, reply(text)])), output_type=list[str], events=seen)
    partials = [event.output for event in seen if isinstance(event, events.PartialOutput)]
    assert (len(partials) > 3, partials[-1]) == (True, whole)
    assert sum(len(json.dumps(each)) for each in partials) < 20 * len(text) + 150_000


def test_a_fork_is_another_conversation_up_to_a_message(mode):
    agent = Agent([add], client=FakeClient(call("add", a=1, b=1), "Two.", "Deux."))
    transcript = mode.run(agent).transcript
    ids = [message.id for message in transcript.messages]
    assert [message.id for message in saved(transcript).messages] == ids == [*dict.fromkeys(ids)]
    result = mode.run(agent, transcript.fork(ids[1]))
    assert (result.text, result.summary.tool_calls, len(transcript.messages)) == ("Deux.", {}, 4)
    assert result.summary.conversation_id != transcript.conversation_id


def test_no_call_of_a_fork_gets_a_reserved_id(mode):
    wanted = call("add", a=1, b=1)
    agent = Agent([add], client=FakeClient(wanted, "Two.", wanted, "Deux."))
    transcript = mode.run(agent).transcript
    fork = transcript.fork(transcript.messages[0].id)
    fork.reserve_call_ids(transcript.call_ids())
    (again,) = mode.run(agent, saved(fork)).transcript.messages[1].tool_calls
    assert transcript.messages[1].tool_calls[0].id == wanted.id != again.id


def arriving(wanted, index=0):
    text = json.dumps(wanted.arguments)
    return [
        events.ToolCallDelta(piece, index, wanted.tool_name, wanted.id)
        for piece in (text[:3], text[3:])
    ]


@pytest.mark.parametrize("first", ["look", "write"])
def test_a_read_only_call_starts_during_the_reply_unless_it_would_overtake(mode, first):
    began, early, ran = threading.Event(), [], []

    def look(n: int) -> int:
        ran.append(current_call().call_id)
        began.set()
        return n

    calls = [call(first, n=1), call("look", n=2)]
    watch = lambda: early.append(began.wait(20 if first == "look" else 0.05))  # noqa: E731
    steps = [*arriving(calls[0]), *arriving(calls[1], 1), watch, reply(*calls)]
    tools = [tool(look, read_only=True), tool(look, name="write")]
    transcript = mode.run(Agent(tools, client=Scripted(steps, [reply("Done.")]))).transcript
    assert (early, sorted(ran)) == ([first == "look"], sorted(each.id for each in calls))
    assert [(r.call_id, r.content) for r in results(transcript)] == [
        (calls[0].id, "1"),
        (calls[1].id, "2"),
    ]


def test_an_early_result_is_dropped_with_its_reply_and_guards_come_first(mode):
    ran = []
    look = tool(lambda n: ran.append(n) or n, name="look", read_only=True)
    lost, denied, kept = call("look", n=1), call("look", n=2), call("look", n=3)
    attempts = (
        [*arriving(lost), ProviderUnavailable("Cut.")],
        [*arriving(denied), reply(denied, kept)],
    )
    client = Retrying(Scripted(*attempts, [reply("Done.")]), first_wait_seconds=0.001)
    guard = hook(before_tool=lambda call: Deny() if call.arguments["n"] == 2 else None)
    transcript = mode.run(Agent([look], client=client, hooks=[guard])).transcript
    assert [(r.call_id, r.is_error) for r in results(transcript)] == [
        (denied.id, True),
        (kept.id, False),
    ]
    assert 2 not in ran


@pytest.mark.parametrize(
    ("output_type", "answer", "output"),
    [(Film, '{"title": "Up"}', {"title": "Up"}), (list[int], '{"value": [1]}', [1])],
)
def test_a_prompts_answer_stays_typed_in_a_run_that_is_not_told(mode, output_type, answer, output):
    wanted = call("add", a=1, b=1)
    client = FakeClient(wanted, answer, "Plain.")
    agent = Agent([tool(add, needs_approval=True)], client=client)
    transcript = saved(pause(mode, agent, output_type=output_type).transcript)
    assert mode.run(agent, transcript, decisions={wanted.id: True}).output == output
    assert client.requests[1].output_schema == client.requests[0].output_schema
    transcript.add_user_message("Thanks.")
    assert (mode.run(agent, transcript).output, client.requests[2].output_schema) == (None, None)


def test_a_prompt_that_is_retried_gets_its_own_answer_again(mode, tmp_path):
    first, second = (Message.from_prompt(text, id=text) for text in "ab")
    with SQLiteStore(tmp_path / "a.db") as store:
        agent = Agent(client=FakeClient("One.", "Two."), store=store)
        answers = [mode.run(agent, m, conversation_id="c").text for m in (first, second) * 2]
    assert answers == ["One.", "Two."] * 2


def test_the_items_of_an_async_iterator_are_a_result(mode):
    async def numbers():
        yield 1
        yield 2

    async def rows():
        return numbers()

    transcript = mode.run(Agent([rows], client=FakeClient(call("rows"), "Done."))).transcript
    assert results(transcript)[0].content == "[1,2]"


def test_a_refusal_that_reports_no_usage_does_not_end_a_limited_conversation(mode):
    client = FakeClient(reply("No.", stop=StopReason.REFUSAL, usage=Usage()), "Yes.")
    agent = Agent(client=client, spend_limit=SpendLimit(tokens=100, per="conversation"))
    transcript = mode.run(agent).transcript
    transcript.add_user_message("Something else.")
    assert mode.run(agent, transcript).text == "Yes."


@pytest.mark.parametrize("decision", [True, Allow()])
def test_an_external_call_takes_no_approval_in_place_of_its_result(mode, decision):
    asked = call("add", a=1, b=2)
    agent = Agent([tool(add, external=True)], client=FakeClient(asked))
    paused = pause(mode, agent)
    assert "approval or a result" in str(paused)
    with pytest.raises(ConfigurationError, match="Give it a Result"):
        mode.run(agent, paused.transcript, decisions={asked.id: decision})


def test_check_output_is_never_given_plain_data_in_place_of_its_type(mode):
    def check(output):
        checked.append(output)
        return Deny("No.") if 3 in output else None

    asked, checked = call("add", a=1, b=2), []
    client = FakeClient(asked, '{"value": [3]}', '{"value": [4]}')
    critic = hook(check_output=check)
    agent = Agent([tool(add, needs_approval=True)], client=client, hooks=[critic])
    transcript = pause(mode, agent, output_type=set[int]).transcript
    with pytest.raises(ConfigurationError, match="same output_type"):
        mode.run(agent, transcript, decisions={asked.id: True})
    assert (results(transcript), checked) == ([], [])
    mode.run(agent, transcript, decisions={asked.id: True}, output_type=set[int])
    assert checked == [{3}, {4}]
    assert transcript.messages[-2].text.startswith("That answer was not accepted: No.")


def test_a_retried_prompt_gets_the_value_that_ended_its_run_and_no_later_answer(mode, tmp_path):
    client = FakeClient(call("add", a=1, b=2), "Welcome.")
    first = Message.from_prompt("Add.", id="first")
    with SQLiteStore(tmp_path / "a.db") as store:
        agent = Agent([tool(add, ends_run=True)], client=client, store=store)
        answers = [mode.run(agent, each, conversation_id="c") for each in (first, "Thanks.", first)]
    assert [(each.text, each.output) for each in answers] == [
        ("3", 3),
        ("Welcome.", None),
        ("3", 3),
    ]
