"""Recording a client's calls, replaying them, and forbidding real ones."""

import asyncio
import json
from dataclasses import dataclass
from pathlib import Path

import pytest
from agentloop_openai.testing import chat_reply
from pydantic import BaseModel, Field
from scenes import add, chat_agent, chat_env

from agentloop import Agent, HostedTool, ModelOptions, Settings, build_client, errors, hookimpl
from agentloop.events import DeltasDiscarded, RetryScheduled, TextDelta
from agentloop.provider import ModelRequest
from agentloop.retry import Retrying
from agentloop.testing import (
    MODES,
    FakeClient,
    Recorder,
    RecordingError,
    Replay,
    Reply,
    call,
    real_calls,
)
from agentloop.transcript import ImagePart, Message, TextPart, ToolCallPart, Transcript

VERSION_1 = Path(__file__).parent / "fixtures" / "recordings" / "version_1.json"
SECRET = "canary-0123456789-secret"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "folder" / "calls.json"


def record(path, *replies, prompt="Hello", **arguments):
    return Agent([add], client=Recorder(FakeClient(*replies), path), **arguments).run(prompt)


def record_a_troubled_run(path, server, mode):
    half = Reply.sse([{"choices": [{"delta": {"content": "It is"}}]}], end="close")
    server.add(Reply("", 429), chat_reply(call("add", a=2, b=3)), half, chat_reply("It is", " 5."))
    with Recorder(build_client(Settings.from_env(chat_env(server))), path) as client:
        return mode.run(Agent([add], client=client), "What is 2 + 3?")


def counts(summary):
    return {name: value for name, value in summary if "attempt" in name or "retr" in name}


@pytest.mark.parametrize("recorded_in", MODES, ids=str)
def test_a_run_replays_in_any_mode_with_its_retries(path, server, recorded_in, mode):
    live = record_a_troubled_run(path, server, recorded_in)
    replay, events = Replay(path), []
    with real_calls(False):
        again = mode.run(Agent([add], client=replay), "What is 2 + 3?", events=events)
    assert again.transcript.messages == live.transcript.messages
    assert again.transcript.charges == live.transcript.charges
    assert (again.summary.usage, counts(again.summary)) == (
        live.summary.usage,
        counts(live.summary),
    )
    assert (replay.unused, len(server.requests)) == (0, 4)
    if mode.streamed:
        retries = [type(event.error) for event in events if isinstance(event, RetryScheduled)]
        assert retries == [errors.RateLimited, errors.ProviderUnavailable]
        shown = [event for event in events if isinstance(event, TextDelta | DeltasDiscarded)]
        dropped = [TextDelta("It is"), DeltasDiscarded()] if recorded_in.streamed else []
        assert shown == [*dropped, TextDelta("It is 5.")]


def test_a_recording_of_format_version_1_still_replays(mode):
    result = mode.run(Agent([add], client=Replay(VERSION_1)), "What is 2 + 3?")
    assert (result.text, result.summary.usage.output_tokens) == ("It is 5.", 10)


def test_an_error_replays_with_its_class_and_fields(path, mode):
    class Busy(errors.RateLimited):
        pass

    failure = Busy("Later.", status_code=429, retry_after=0, phase="status", request_sent=True)
    with pytest.raises(Busy) as live:
        mode.run(Agent(client=Recorder(Retrying(FakeClient(failure, failure), 2), path)))
    with pytest.raises(errors.RateLimited, match="Later") as again:
        mode.run(Agent(client=Replay(path)))
    for name in ("status_code", "retry_after", "phase", "request_sent", "attempt_log"):
        assert getattr(again.value, name) == getattr(live.value, name)
    assert counts(again.value.summary) == counts(live.value.summary)


def test_a_changed_request_is_shown_as_a_diff(path, mode):
    rules = [f"Rule {number}." for number in range(200)]
    record(path, "Hi", system="\n".join(rules))
    rules[100] = "Be rude."
    with pytest.raises(RecordingError, match="record it again") as caught:
        mode.run(Agent([add], client=Replay(path), system="\n".join(rules)))
    lines = str(caught.value).splitlines()
    assert {"-Rule 100.\\n", "+Be rude.\\n"} < set(lines)
    assert len(lines) < 15


def test_a_changed_tool_result_is_shown_against_the_nearest_call(path):
    def broken(a: int, b: int) -> int:
        """Add two numbers."""
        return a - b

    record(path, call("add", a=2, b=3), "5")
    broken.__name__ = "add"
    with pytest.raises(RecordingError, match=r'-\s+"content": "5"\n\+\s+"content": "-1"'):
        Agent([broken], client=Replay(path)).run("Hello")


def test_a_change_that_a_hook_makes_to_earlier_messages_is_noticed(path):
    class Rewrite:
        @hookimpl
        def prepare_request(self, request):
            first, *rest = request.messages
            changed = (Message.from_prompt("Goodbye") if rest else first, *rest)
            return request.model_copy(update={"messages": changed})

    record(path, call("add", a=2, b=3), "5")
    with pytest.raises(RecordingError, match="Goodbye"):
        Agent([add], client=Replay(path), hooks=[Rewrite()]).run("Hello")


def test_a_call_more_than_was_recorded_is_refused(path):
    record(path, "Hi")
    agent = Agent([add], client=Replay(path))
    agent.run("Hello")
    with pytest.raises(RecordingError, match="All 1 calls"):
        agent.run("Hello")


def test_call_ids_that_are_minted_anew_still_match(path, mode):
    nameless = ToolCallPart(id="", tool_name="add", arguments={"a": 1, "b": 1})
    record(path, [nameless, nameless], "2")
    assert mode.run(Agent([add], client=Replay(path))).text == "2"


def test_runs_side_by_side_replay_in_another_order(path):
    async def ask_all(client, prompts):
        return await asyncio.gather(*map(Agent(client=client).arun, prompts))

    prompts = [f"Say {number}" for number in range(20)]
    echo = FakeClient(*[lambda request: request.messages[0].text] * len(prompts))
    asyncio.run(ask_all(Recorder(echo, path), prompts))
    assert asyncio.run(ask_all(Replay(path), prompts[::-1])) == prompts[::-1]


def test_an_abandoned_stream_replays_as_far_as_it_was_read(path, server):
    server.add(chat_reply("One", "Two"))
    request = ModelRequest(messages=(Message.from_prompt("Count."),))
    client = Recorder(build_client(Settings.from_env(chat_env(server))), path)
    with client, client.stream(request) as stream:
        next(stream)
    with Replay(path).stream(request) as stream:
        assert next(stream) == TextDelta("One")
        with pytest.raises(RecordingError, match="interrupted"):
            next(stream)


def test_a_replay_claims_what_the_recorded_client_did(path):
    search = HostedTool(kind="web_search")
    live = FakeClient("Hi", name="acme", model="anvil", hosted_tools=["web_search"])
    Agent([search], client=Recorder(live, path)).run("Hello")
    summary = Agent([search], client=Replay(path)).run_result("Hello").summary
    assert (summary.provider, summary.model) == ("acme", "anvil")


@pytest.mark.parametrize(
    "options",
    [
        {"extra_headers": {"x-anything": f"Bearer {SECRET}"}},
        {"extra_body": {"sources": [{"api_key": SECRET}]}},
    ],
)
def test_a_secret_in_vendor_options_stays_out_of_the_file(path, options):
    echo = errors.AuthError(f"{SECRET} is wrong.")
    with pytest.raises(errors.AuthError):
        record(path, echo, model_options=ModelOptions(**options))
    assert SECRET not in path.read_text()
    rotated = ModelOptions(**json.loads(json.dumps(options).replace("canary", "rotated")))
    with pytest.raises(errors.AuthError, match=r"\*\*\* is wrong"):
        Agent([add], client=Replay(path), model_options=rotated).run("Hello")


@pytest.mark.parametrize("source", ["environment", "list", "text"])
def test_a_secret_in_a_prompt_or_a_stream_stays_out_of_the_file(path, server, monkeypatch, source):
    secrets = {"environment": (), "list": [SECRET], "text": SECRET}[source]
    if source == "environment":
        monkeypatch.setenv("SHOP_TOKEN", SECRET)
    halves = [{"choices": [{"delta": {"content": half}}]} for half in (SECRET[:9], SECRET[9:])]
    server.add(Reply.sse(halves), chat_reply(SECRET[:9], SECRET[9:]))
    with Recorder(build_client(Settings.from_env(chat_env(server))), path, secrets=secrets) as live:
        assert MODES[1].run(Agent(client=live), f"Use {SECRET}").text == SECRET
    assert "canary" not in path.read_text()
    assert Agent(client=Replay(path, secrets=secrets)).run(f"Use {SECRET}") == "***"


def test_the_file_is_readable_and_holds_each_message_once(path):
    prompt = ["Gr\u00fc\u00df dich", ImagePart.from_bytes(b"\0" * 100_000, "image/png")]
    record(path, *[call("add", a=n, b=1) for n in range(30)], "Done", prompt=prompt)
    text = path.read_text(encoding="utf-8")
    assert text.count("Gr\u00fc\u00df dich") == text.count("Add two numbers.") == 1
    assert len(text) < 50_000
    other = [prompt[0], ImagePart.from_bytes(b"\1" * 100_000, "image/png")]
    with pytest.raises(RecordingError, match="sha256"):
        Agent([add], client=Replay(path)).run(other)
    assert Agent([add], client=Replay(path)).run(prompt) == "Done"


def test_a_file_as_windows_saves_it_replays(tmp_path):
    saved = tmp_path / "saved.json"
    saved.write_text(VERSION_1.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert Agent([add], client=Replay(saved)).run("What is 2 + 3?") == "It is 5."


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[: len(text) // 2], "not valid JSON"),
        (lambda text: "[" * 100_000, "not valid JSON"),
        (lambda text: "[]", "is damaged"),
        (lambda text: text.replace('"version": 1', '"version": 3'), "version 3, .* newer"),
        (lambda text: text.replace('"continues": 0', '"continues": 1'), "no earlier call"),
        (lambda text: text.replace("RateLimited", "SystemExit"), "error.type: .*not the name"),
        (lambda text: text.replace('"end_turn"', '"nap"'), "calls.1.response.stop_reason"),
    ],
)
def test_a_damaged_or_newer_file_is_refused_with_its_cause(tmp_path, damage, cause):
    (tmp_path / "bad.json").write_text(damage(VERSION_1.read_text()))
    with pytest.raises(RecordingError, match=f"bad.json .*{cause}"):
        Replay(tmp_path / "bad.json")


def test_a_missing_file_is_named(path):
    with pytest.raises(RecordingError, match=r"calls\.json cannot be read"):
        Replay(path)


def test_forbidding_real_calls_stops_every_client_but_scripts(server, path, mode):
    class Outsider:
        name, model = "acme", "anvil"

        def complete(self, request):
            raise AssertionError("called")

    request = ModelRequest(messages=(Message.from_prompt("Hello"),))
    server.add(chat_reply("Hi"))
    with chat_agent(server) as agent, real_calls(False):
        for client in (agent.client, Outsider(), Recorder(Outsider(), path)):
            with pytest.raises(errors.ConfigurationError, match="forbidden"):
                mode.run(Agent(client=client))
            with pytest.raises(errors.ConfigurationError, match="forbidden"):
                mode.complete(client, request)
        assert not server.connections
        assert mode.run(Agent(client=Retrying(FakeClient("Hi")))).text == "Hi"
        with real_calls(True):
            assert mode.run(agent).text == "Hi"


def test_a_recording_is_whole_after_each_call_even_if_its_file_was_removed(tmp_path):
    path, prompts = tmp_path / "calls.json", ["a", "b", "c", "a"]
    agent = Agent(client=Recorder(FakeClient("1", "2", "3", "4"), path))
    for number, prompt in enumerate(prompts, 1):
        if prompt == "c":
            path.unlink()
        agent.run(prompt)
        assert Replay(path).unused == number
    replayed = Agent(client=Replay(path))
    assert [replayed.run(prompt) for prompt in "caba"] == ["3", "1", "2", "4"]


def cancel_and_go_on(client, is_async):
    """Cancels at the first text, and then asks again."""
    agent = Agent(client=client)

    async def read():
        async with agent.astream("Count.") as stream:
            async for event in stream:
                if isinstance(event, TextDelta):
                    stream.cancel()

    def read_sync():
        with agent.stream("Count.") as stream:
            for event in stream:
                if isinstance(event, TextDelta):
                    stream.cancel()

    with pytest.raises(errors.RunCancelled) as stopped:
        asyncio.run(read()) if is_async else read_sync()
    assert stopped.value.transcript.messages[-1].interrupted
    return agent.converse_result(stopped.value.transcript).text


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("arrives_whole", [False, True])
def test_a_conversation_that_was_cancelled_in_a_reply_replays(
    path, server, is_async, arrives_whole
):
    begun = Reply.sse([{"choices": [{"delta": {"content": "One"}}]}], end="hang")
    server.add(begun, chat_reply("Again."))
    live = build_client(Settings.from_env(chat_env(server)))
    with Recorder(
        FakeClient(["One", ", two"], "Again.") if arrives_whole else live, path
    ) as client:
        assert cancel_and_go_on(client, is_async) == "Again."
    assert cancel_and_go_on(Replay(path), is_async) == "Again."


def test_how_much_of_an_interrupted_reply_was_read_is_not_compared(path):
    def after(text):
        read = Message(role="assistant", content=[TextPart(text=text)], interrupted=True)
        return Transcript(messages=[Message.from_prompt("Count."), read])

    Agent(client=Recorder(FakeClient("Again."), path)).converse(after("One"))
    assert Agent(client=Replay(path)).converse_result(after("One, two")).text == "Again."


def test_a_miss_that_follows_a_sub_agents_miss_shows_that_one_too(path):
    def run(client, system):
        helper = Agent(client=client, name="helper", system=system)
        return Agent([helper.as_tool("Helps.")], client=client).run("Hello")

    run(Recorder(FakeClient(call("helper", task="Help."), "Helped.", "Done."), path), "Be brief.")
    with pytest.raises(RecordingError) as missed:
        run(Replay(path), "Be thorough.")
    assert '+  "system": "Be thorough."' in str(missed.value.__cause__)


@dataclass
class Book:
    year: int


class Film(BaseModel):
    year: int = Field(alias="releaseYear")


@pytest.mark.parametrize(
    ("reply", "output_type", "expected"),
    [
        (Film(releaseYear=1927), Film, Film(releaseYear=1927)),
        (Book(1927), Book, Book(1927)),
        ({"releaseYear": 1927}, Film, Film(releaseYear=1927)),
        ({"value": [Film(releaseYear=1927)]}, list[Film], [Film(releaseYear=1927)]),
    ],
)
def test_a_fake_client_sends_a_model_or_a_dict_as_json(reply, output_type, expected):
    result = Agent(client=FakeClient(reply)).run_result("Name one.", output_type=output_type)
    assert result.output == expected


@pytest.mark.parametrize("reply", [None, 7, ["Hello", 7], lambda request: None])
def test_a_fake_client_names_a_reply_that_it_cannot_give(reply):
    with pytest.raises(TypeError, match=r"FakeClient cannot reply with (None|7)\."):
        Agent(client=FakeClient(reply)).run("Hello")
