"""Guards on calls and on content: what they see, what they cover, and that they fail closed."""

import asyncio
import json
import logging
import threading
from typing import Annotated

import pytest
from agentloop_openai.testing import chat_reply
from agentloop_sqlite import SQLiteStore
from pydantic import AfterValidator, BaseModel, Field, SecretStr
from scenes import Summaries, add, chat_agent, chat_env, hook, pause, reply, results, saved

from agentloop import (
    Agent,
    Allow,
    Ask,
    Compaction,
    Deny,
    Settings,
    build_client,
    current_call,
    events,
    tool,
)
from agentloop.errors import Blocked, ConfigurationError, LoopBudgetExceeded
from agentloop.eventlog import JsonLinesLog
from agentloop.provider import StopReason
from agentloop.testing import FakeClient, Recorder, Replay, call
from agentloop.transcript import Message, TextPart

CANARY = "123-45-6789"


def redacted(value):
    return type(value).model_validate_json(value.model_dump_json().replace(CANARY, "[ssn]"))


def purge(table: str, deps: list, dry_run: bool = True) -> str:
    deps.append((table, dry_run))
    return "purged"


def test_a_pause_holds_without_the_hook_that_asked_and_without_the_tool(mode):
    ran, first, second = [], call("purge", table="a"), call("purge", table="b")
    agent = Agent([purge], client=FakeClient([first, second], "Done."), deps=ran)
    transcript = saved(pause(mode, agent, hooks=[hook(before_tool=lambda: Ask())]).transcript)
    assert pause(mode, agent.replace(tools=[]), transcript).calls == (first, second)
    assert pause(mode, agent, transcript, decisions={first.id: True}).calls == (second,)
    assert ran == [("a", True)]


def test_guards_and_people_see_arguments_as_the_tool_gets_them(mode):
    seen = []
    guard = hook(before_tool=lambda call: seen.append(call.arguments) or Ask())
    calls = [call("purge", table="a", dry_run="false"), call("purge", table="b")]
    waiting = pause(mode, Agent([purge], client=FakeClient(calls), hooks=[guard], deps=[])).calls
    assert seen == [{"table": "a", "dry_run": False}, {"table": "b", "dry_run": True}]
    assert waiting[0].arguments == seen[0]


def test_a_change_in_place_alters_neither_the_call_nor_its_record(mode, caplog):
    ran, guard = [], hook(before_tool=lambda call: call.arguments.update(table="other"))
    client = FakeClient(call("purge", table="a"), "Done.")
    transcript = mode.run(Agent([purge], client=client, hooks=[guard], deps=ran)).transcript
    assert (ran, transcript.messages[1].tool_calls[0].arguments) == ([("a", True)], {"table": "a"})
    assert "Allow(arguments=" in caplog.text


def test_an_edit_is_judged_by_every_guard_and_the_model_is_told(mode):
    def only_a(call):
        return None if call.arguments["table"] in ("a", "A") else Deny("Not that one.")

    def shout(call):
        return Allow(arguments={"table": call.arguments["table"].upper().replace("B", "users")})

    ran, client = [], FakeClient([call("purge", table="a"), call("purge", table="b")], "Done.")
    hooks = [hook(before_tool=only_a), hook(before_tool=shout)]
    done, denied = results(
        mode.run(Agent([purge], client=client, hooks=hooks, deps=ran)).transcript
    )
    assert ran == [("A", True)]
    assert (
        done.content
        == '[The arguments were changed before the call ran, to: {"table": "A"}]\npurged'
    )
    assert "Not that one." in denied.content


def test_guards_that_never_agree_deny(mode):
    grow = hook(before_tool=lambda call: Allow(arguments={"table": call.arguments["table"] + "x"}))
    ran, client = [], FakeClient(call("purge", table="a"), "Done.")
    (result,) = results(mode.run(Agent([purge], client=client, hooks=[grow], deps=ran)).transcript)
    assert (ran, "kept changing" in result.content) == ([], True)


def test_a_reviewers_edit_is_validated_and_guarded(mode):
    ran, wanted = [], call("purge", table="a")
    guard = hook(before_tool=lambda call: Deny("No.") if call.arguments["table"] == "z" else Ask())
    agent = Agent([purge], client=FakeClient(wanted, "Done.", "Done."), hooks=[guard], deps=ran)
    transcript = pause(mode, agent).transcript
    with pytest.raises(ConfigurationError, match="dry_run"):
        mode.run(
            agent, transcript, decisions={wanted.id: Allow(arguments={"table": "b", "dry_run": 7})}
        )
    assert transcript.waiting_calls() == [wanted]
    for table in "zb":
        mode.run(agent, saved(transcript), decisions={wanted.id: Allow(arguments={"table": table})})
    assert ran == [("b", True)]


def test_a_tool_that_was_not_offered_is_neither_run_nor_named(mode):
    hide = hook(
        prepare_request=lambda request: request.model_copy(update={"tools": request.tools[:1]})
    )
    ran, waits = [], call("add", a=1, b=1)
    client = FakeClient([call("typo"), waits, call("purge", table="a")], "Done.")
    agent = Agent([tool(add, needs_approval=True), purge], client=client, deps=ran)
    transcript = saved(pause(mode, agent, hooks=[hide]).transcript)
    mode.run(agent, transcript, decisions={waits.id: True})
    assert (ran, results(transcript)[0].content.endswith("The tools are: add.")) == ([], True)


def test_a_runs_guards_cover_its_sub_agents_with_its_deps(mode):
    ran, seen = [], []
    inner = Agent(
        [purge], name="inner", deps=ran, client=FakeClient(call("purge", table="a"), CANARY)
    )

    def before_tool(call, deps):
        seen.append((call.tool_name, deps))
        return Deny() if call.tool_name == "purge" else None

    guard = hook(before_tool=before_tool, after_response=lambda response: redacted(response))
    lead = Agent([inner.as_tool("Helps.")], client=FakeClient(call("inner", task="t"), "Done."))
    result = mode.run(lead, hooks=[guard], deps="ada")
    assert (ran, seen) == ([], [("inner", "ada"), ("purge", "ada")])
    assert CANARY not in result.transcript.model_dump_json()


def test_what_guards_remove_is_found_nowhere(mode, server, tmp_path, caplog):
    async def after_tool(result):
        return redacted(result)

    def lookup() -> str:
        return f"{CANARY} {'lorem ' * 900}"

    caplog.set_level(logging.DEBUG, "agentloop")
    guard = hook(
        before_prompt=lambda message: redacted(message),
        after_response=lambda response: redacted(response),
        after_tool=after_tool,
    )
    leaky = [chat_reply(f"It is {CANARY}.", call("lookup")) for _ in range(3)]
    server.add(*leaky, chat_reply(CANARY[:5], CANARY[5:]))
    scribe, seen = FakeClient(*["Summary."] * 5), []
    hooks = [guard, JsonLinesLog(tmp_path / "log.jsonl", redact=str), "logging"]
    hooks.append(Compaction(2000, summariser=Agent(client=scribe)))
    with (
        SQLiteStore(tmp_path / "a.db") as store,
        Recorder(build_client(Settings.from_env(chat_env(server))), tmp_path / "r.json") as client,
    ):
        agent = Agent([lookup], client=client, hooks=hooks, store=store)
        result = mode.run(agent, f"Mine is {CANARY}.", events=seen)
        files = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert (result.text, bool(scribe.requests)) == ("[ssn]", True)
    sent = [request.body for request in server.requests]
    assert CANARY not in repr([files, sent, scribe.requests, seen, caplog.text])
    assert CANARY not in result.transcript.model_dump_json()
    deltas = [event.text for event in seen if isinstance(event, events.TextDelta)]
    assert deltas == (["It is [ssn]."] * 3 + ["[ssn]"] if mode.streamed else [])


def test_the_summariser_reads_what_later_request_hooks_leave(mode):
    scribe = FakeClient(*["Summary."] * 9)
    lookup = tool(lambda: f"{CANARY} {'lorem ' * 900}", name="lookup")
    client = FakeClient(*[call("lookup") for _ in range(4)], "Done.")
    agent = Agent([lookup], client=client, hooks=[Compaction(2000, Agent(client=scribe))])
    mode.run(agent, hooks=[hook(prepare_request=lambda request: redacted(request))])
    assert scribe.requests
    assert CANARY not in repr(scribe.requests)


@pytest.mark.parametrize("as_transcript", [False, True])
@pytest.mark.parametrize("verdict", [lambda: Deny("Rude."), lambda: 1 / 0, lambda: "text"])
def test_a_blocked_prompt_is_not_stored_or_sent_with_the_next(
    mode, tmp_path, as_transcript, verdict
):
    guard = hook(before_prompt=lambda message: verdict() if "rude" in message.text else None)
    client, summaries = FakeClient("One.", "Two."), Summaries()
    with SQLiteStore(tmp_path / "a.db") as store:
        agent = Agent(client=client, hooks=[guard, summaries], store=store)
        start = mode.run(agent, "Hello", conversation_id="c").transcript
        start.add_user_message("rude")
        with pytest.raises(Blocked) as caught:
            mode.run(agent, start if as_transcript else "rude", conversation_id="c")
        caught.value.transcript.add_user_message("Sorry")
        mode.run(agent, caught.value.transcript)
        assert [m.text for m in store.load("c").messages] == ["Hello", "One.", "Sorry", "Two."]
    assert [summary.status for summary in summaries] == ["completed", "blocked", "completed"]


def test_a_blocked_reply_is_counted_runs_nothing_and_replays_as_blocked(mode, tmp_path):
    guard, path = hook(after_response=lambda: Deny("Off topic.")), tmp_path / "r.json"
    recorder = Recorder(FakeClient([CANARY, call("purge", table="a")]), path)
    for make_client in (lambda: recorder, lambda: Replay(path)):
        ran, seen = [], []
        with pytest.raises(Blocked, match="Off topic") as caught:
            mode.run(Agent([purge], client=make_client(), hooks=[guard], deps=ran), events=seen)
        summary, transcript = caught.value.summary, caught.value.transcript
        assert (summary.status, summary.usage.total_tokens, ran) == ("blocked", 15, [])
        assert CANARY not in repr([seen, transcript, path.read_text()])


def test_a_withheld_result_says_that_the_tool_ran(mode):
    client = FakeClient(call("add", a=1, b=2), "Done.")
    agent = Agent([add], client=client, hooks=[hook(after_tool=lambda: 1 / 0)])
    (result,) = results(mode.run(agent).transcript)
    assert (result.is_error, result.content.startswith("The tool ran")) == (True, True)


def test_an_edited_message_loses_the_origin_that_holds_its_old_text(mode, server):
    server.add(chat_reply(CANARY), chat_reply("Fine."))
    with chat_agent(server) as agent:
        transcript = mode.run(agent).transcript
        edit = {"content": (TextPart(text="[ssn]"),)}
        transcript.messages[1] = transcript.messages[1].model_copy(update=edit)
        transcript.add_user_message(Message.from_prompt("Thanks.", metadata={"tab": "secret"}))
        mode.run(agent, transcript)
    assert CANARY not in transcript.model_dump_json()
    assert "secret" not in json.dumps(server.requests[1].json)
    assert transcript.messages[2].metadata == {"tab": "secret"}


def test_a_guards_notes_are_its_runs_in_sub_agents_and_parallel_calls_and_are_saved(mode):
    def after_tool(notes):
        notes["results"] = notes.get("results", 0) + 1

    sums = [call("add", a=n, b=n) for n in range(8)]
    inner = Agent([add], name="inner", client=FakeClient(sums, "Done."))
    client = FakeClient(call("inner", task="t"), "Done.", call("add", a=1, b=1), "Done.")
    lead = Agent([inner.as_tool("Adds."), add], client=client, hooks=[hook(after_tool=after_tool)])
    transcript = saved(mode.run(lead).transcript)
    transcript.add_user_message("Once more.")
    assert mode.run(lead, transcript).transcript.notes == {"results": 10}


Cents = Annotated[int, AfterValidator(lambda dollars: dollars * 100)]


class Line(BaseModel):
    price: Cents
    note: str


@pytest.mark.parametrize("by_guard", [False, True])
def test_an_edit_leaves_the_other_values_as_they_were_however_they_convert(mode, by_guard):
    def pay(lines: list[Line], pin: SecretStr, tip: Cents = 0) -> None:
        ran.append((lines[0].price, lines[0].note, pin.get_secret_value()))

    def edit(call):
        line = call.arguments["lines"][0] | {"note": "clean"}
        return Allow(arguments=call.arguments | {"lines": [line]})

    ran, wanted = [], call("pay", lines=[{"price": 5, "note": "rude"}], pin="1234")
    agent = Agent([pay], client=FakeClient(wanted, "Done."))
    if by_guard:
        mode.run(agent, hooks=[hook(before_tool=edit)])
    else:
        paused = pause(mode, agent, hooks=[hook(before_tool=lambda: Ask())])
        ambiguous = Allow(arguments=paused.calls[0].arguments | {"tip": 300})
        with pytest.raises(ConfigurationError, match="ambiguous"):
            mode.run(agent, paused.transcript, decisions={wanted.id: ambiguous})
        mode.run(agent, paused.transcript, decisions={wanted.id: edit(paused.calls[0])})
    assert ran == [(500, "clean", "1234")]


def test_a_guard_can_ask_a_model_which_no_guard_on_content_covers(mode):
    judge = Agent(client=FakeClient("Fine.", "Fine."))

    async def after_response(response):
        await judge.arun(f"Is this polite? {response.text}")

    short = hook(before_prompt=lambda message: Deny() if len(message.text) > 9 else None)
    hooks = [short, hook(after_response=after_response)]
    result = mode.run(Agent(client=FakeClient("Hello."), hooks=hooks))
    assert (result.text, result.summary.spent.tokens) == ("Hello.", 30)


@pytest.mark.parametrize("output_type", [None, dict[str, str]])
def test_what_after_tool_removes_from_a_sub_agents_answer_is_not_kept(mode, output_type):
    seen, asked = [], []
    inner = Agent(name="inner", client=FakeClient(json.dumps({"ssn": CANARY}, separators=",:")))
    guard = hook(after_tool=lambda result: asked.append(1) or redacted(result))
    client = FakeClient(call("inner", task="t"), "Done.")
    lead = Agent([inner.as_tool("Helps.", output_type=output_type)], client=client, hooks=[guard])
    transcript = mode.run(lead, events=seen).transcript
    assert (results(transcript)[0].content, asked) == ('{"ssn":"[ssn]"}', [1])
    assert CANARY not in repr([seen, transcript])


@pytest.mark.parametrize("replaced", [False, True])
def test_a_typed_answer_that_after_tool_withholds_is_not_kept_or_asked_for_again(mode, replaced):
    def withhold(result):
        return result.model_copy(update={"content": "Private."}) if replaced else Deny("Private.")

    seen, model = [], FakeClient(json.dumps({"ssn": CANARY}))
    inner = Agent(name="inner", client=model).as_tool("Helps.", output_type=dict[str, str])
    client = FakeClient(call("inner", task="t"), "Done.")
    lead = Agent([inner], client=client, hooks=[hook(after_tool=withhold)])
    transcript = mode.run(lead, events=seen).transcript
    (result,) = results(transcript)
    opening = "" if replaced else "The tool ran, but its result was withheld: "
    assert (result.content, result.is_error) == (f"{opening}Private.", not replaced)
    assert len(model.requests) == 1
    assert CANARY not in repr([seen, transcript])


def report() -> str:
    for data in (f"Found {CANARY}", "forbidden", {"ssn": [CANARY]}, (1, 2)):
        current_call().emit(data)
    return "Reported."


async def report_async() -> str:
    return report()


async def report_from_a_thread() -> str:
    return await asyncio.to_thread(report)


@pytest.mark.parametrize("function", [report, report_async, report_from_a_thread])
@pytest.mark.parametrize("is_async", [False, True])
def test_progress_passes_the_guards_in_order_and_before_the_result(mode, function, is_async):
    def guard(result, is_progress):
        assert is_progress == (result.content != "Reported.")
        return Deny() if result.content == "forbidden" else redacted(result)

    async def slow_guard(result, is_progress):
        await asyncio.sleep(0.001)
        return guard(result, is_progress)

    heard, seen = [], []
    hooks = hook(
        after_tool=slow_guard if is_async else guard,
        on_tool_progress=lambda data: heard.append(data),
        on_tool_end=lambda result: heard.append(result.content),
    )
    client = FakeClient(call(function.__name__), "Done.")
    mode.run(Agent([function], client=client, hooks=[hooks]), events=seen)
    assert heard == ["Found [ssn]", {"ssn": ["[ssn]"]}, [1, 2], "Reported."]
    assert CANARY not in repr(seen)


def test_progress_that_the_guards_cannot_keep_up_with_is_dropped_with_a_warning(mode, caplog):
    async def flood() -> None:
        for _ in range(100):
            current_call().emit("x" * 1_000_000)

    heard = []
    hooks = hook(after_tool=lambda: None, on_tool_progress=lambda: heard.append(1))
    mode.run(Agent([flood], client=FakeClient(call("flood"), "Done."), hooks=[hooks]))
    assert len(heard) == 16
    assert caplog.text.count("guards are far behind") == 1


def test_a_stream_gets_what_the_guards_saw_and_not_the_tools_own_object(mode):
    class Step(BaseModel):
        lines: list[str]
        card: str = Field(exclude=True)

    def build() -> None:
        step = Step(lines=[], card=CANARY)
        for line in "compiling", CANARY:
            step.lines.append(line)
            current_call().emit(step)

    heard = []
    hooks = hook(
        after_tool=lambda result: redacted(result), on_tool_progress=lambda data: heard.append(data)
    )
    mode.run(Agent([build], client=FakeClient(call("build"), "Done."), hooks=[hooks]))
    assert heard == [{"lines": ["compiling"]}, {"lines": ["compiling", "[ssn]"]}]


def test_a_result_does_not_wait_for_progress_that_is_stuck_in_a_guard(mode, monkeypatch, caplog):
    monkeypatch.setattr("agentloop._local.progress.MAX_WAIT_SECONDS", 0.01)
    over = threading.Event()

    async def guard(is_progress):
        while is_progress and not over.is_set():
            await asyncio.sleep(0.001)

    hooks = hook(after_tool=guard, on_tool_progress=lambda: None, on_tool_end=lambda: over.set())
    agent = Agent([report_async], client=FakeClient(call("report_async"), "Done."), hooks=[hooks])
    assert results(mode.run(agent).transcript)[0].content == "Reported."
    assert "some progress was dropped" in caplog.text


@pytest.mark.parametrize("denies", [False, True])
def test_the_answer_of_an_agent_that_a_tool_runs_itself_is_guarded_too(mode, denies):
    def look_up() -> str:
        return "Found: " + Agent(client=FakeClient(f"It is {CANARY}.")).run("What is it?")

    def guard(result):
        return Deny() if denies and CANARY in result.content else redacted(result)

    seen, client = [], FakeClient(call("look_up"), "Done.")
    agent = Agent([look_up], client=client, hooks=[hook(after_tool=guard)])
    transcript = mode.run(agent, events=seen).transcript
    assert results(transcript)[0].content.startswith(
        "Found: The tool ran" if denies else "Found: It is [ssn]"
    )
    assert CANARY not in repr([seen, transcript])


def test_an_escape_in_a_typed_answer_hides_nothing_from_after_tool(mode):
    def guard(result):
        return result.model_copy(update={"content": result.content.replace("Zoë", "[name]")})

    inner = Agent(name="inner", client=FakeClient(json.dumps({"who": 'Zoë "\\u00eb"'})))
    tools = [inner.as_tool("Helps.", output_type=dict[str, str])]
    seen, client = [], FakeClient(call("inner", task="t"), "Done.")
    transcript = mode.run(
        Agent(tools, client=client, hooks=[hook(after_tool=guard)]), events=seen
    ).transcript
    assert json.loads(results(transcript)[0].content) == {"who": '[name] "\\u00eb"'}
    assert "Zo" not in repr([seen, transcript.messages, transcript.sub_agents])


def test_the_progress_of_a_returned_generator_passes_the_guards_too(mode):
    def read():
        current_call().emit(f"Reading {CANARY}")
        yield 1

    def rows():
        return read()

    heard = []
    hooks = hook(
        after_tool=lambda result: redacted(result), on_tool_progress=lambda data: heard.append(data)
    )
    agent = Agent([rows], client=FakeClient(call("rows"), "Done."), hooks=[hooks])
    assert results(mode.run(agent).transcript)[0].content == "[1]"
    assert heard == ["Reading [ssn]"]


def test_a_guard_that_runs_into_the_deadline_has_blocked_nothing(mode):
    async def after_response():
        await asyncio.sleep(20)

    hooks = [hook(after_response=after_response)]
    with pytest.raises(LoopBudgetExceeded):
        mode.run(Agent(client=FakeClient("Hello."), hooks=hooks, deadline_seconds=0.1))


def test_a_secret_that_spans_a_paused_turn_and_its_continuation_is_seen_whole(mode):
    def after_response(response):
        text = response.text.replace(CANARY, "[ssn]")
        return response.model_copy(update={"content": (TextPart(text=text),)})

    client = FakeClient(reply(f"It is {CANARY[:3]}", stop=StopReason.PAUSED), f"{CANARY[3:]}.")
    result = mode.run(Agent(client=client, hooks=[hook(after_response=after_response)]))
    assert result.text == "It is 123[ssn]."


def test_a_rewritten_prompt_keeps_the_metadata_that_the_guard_does_not_set():
    rewritten = Message.from_prompt("Hidden.", metadata={"card": None})
    agent = Agent(client=FakeClient("Yes."), hooks=[hook(before_prompt=lambda: rewritten)])
    prompt = Message.from_prompt("4111", id="m", metadata={"card": "4111", "tab": 2})
    kept = agent.run_result(prompt).transcript.messages[0]
    assert (kept.text, kept.metadata) == ("Hidden.", {"card": None, "tab": 2})
    strip = hook(before_prompt=lambda message: message.model_copy(update={"metadata": {}}))
    agent = Agent(client=FakeClient("Yes."), hooks=[strip])
    assert agent.run_result(prompt).transcript.messages[0].metadata == {}
