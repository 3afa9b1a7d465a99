"""One job for each feature. Most have their model in the process, so that no HTTP hides the cost.

`plain_rounds` uses no feature, and is the one to compare the others with.
"""

import json
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import task
from agentloop_anthropic.testing import messages_reply
from agentloop_batch import Batched
from agentloop_batch.testing import BatchApis
from agentloop_openai.testing import chat_reply
from agentloop_sqlite import SQLiteStore
from pydantic import BaseModel

from agentloop import (
    Agent,
    Allow,
    ApprovalRequired,
    Compaction,
    Deny,
    LoopOptions,
    Result,
    Settings,
    SpendLimit,
    Transcript,
    build_client,
    current_call,
    hookimpl,
    tool,
)
from agentloop.client import Client, deltas_of
from agentloop.events import TextDelta
from agentloop.provider import ModelResponse, StopReason, Usage
from agentloop.testing import Recorder, Replay, call
from agentloop.transcript import Message, TextPart

from .harness import agent_at, all_at_once, expecting, job, scripted

USAGE = Usage(input_tokens=10, output_tokens=5)
PIECE_CHARACTERS = 20


class Model(Client):
    """Answers `script(number)` to a run's requests, which it counts from 0."""

    name = model = "scripted"

    def __init__(self, script):
        self.script, self.numbers = script, count()

    async def exchange(self, request, call):
        reply = self.script(next(self.numbers))
        part = TextPart(text=reply) if isinstance(reply, str) else reply
        facts = {"usage": USAGE, "provider": self.name, "model": self.model}
        response = ModelResponse(content=(part,), stop_reason=StopReason.END_TURN, **facts)
        if call.stream and isinstance(reply, str):
            for start in range(0, len(reply), PIECE_CHARACTERS):
                yield TextDelta(reply[start : start + PIECE_CHARACTERS])
        elif call.stream:
            for delta in deltas_of(response):
                yield delta
        yield response


def calling(rounds, name="echo", **arguments):
    arguments = arguments or {"text": "hello"}
    return Model(lambda number: call(name, **arguments) if number < rounds else "done")


def echo(text: str) -> str:
    return text


def rounds_with(size, tools=(echo,), **arguments):
    def work(mode):
        agent = Agent(tools, client=calling(size), max_iterations=10**6, **arguments)
        expecting("done", agent, "Go")(mode)

    return work


def hook(**functions):
    return type("Hook", (), {name: hookimpl(each) for name, each in functions.items()})()


@contextmanager
def temporary(name):
    with TemporaryDirectory() as folder:
        yield Path(folder) / name


@job(100)
def plain_rounds(size):
    yield rounds_with(size)


@job(100)
def rounds_with_guards(size):
    guards = hook(
        before_prompt=lambda self, message: message.model_copy(),
        after_response=lambda self, response: response.model_copy(),
        before_tool=lambda self, call, deps: Allow(arguments=call.arguments),
        after_tool=lambda self, result: result.model_copy(),
    )
    yield rounds_with(size, hooks=[guards])


@job(100)
def rounds_read_only(size):
    yield rounds_with(size, [tool(echo, read_only=True)])


@job(100)
def rounds_with_a_spend_limit(size):
    yield rounds_with(size, spend_limit=SpendLimit(tokens=10**9, per="conversation"))


@job(200)
def tools_enabled_per_user(size):
    more = [tool(echo, name=f"t{n}", enabled=lambda deps, n=n: n % deps) for n in range(size)]
    yield rounds_with(10, [echo, *more], deps=2, system=lambda deps: f"You help {deps}.")


@job(200)
def tools_deferred(size):
    def work(mode):
        client = calling(10, "search_tools", query="tool about topic7")
        expecting("done", agent.replace(client=client), "Go")(mode)

    more = [tool(echo, name=f"t{n}", description=f"On topic{n}.", defer=True) for n in range(size)]
    agent = Agent(more, client=calling(0))
    yield work


@job(200)
def tools_in_a_replaced_agent(size):
    agent = Agent([tool(echo, name=f"t{n}") for n in range(size)], client=calling(0))
    yield lambda mode: mode.run(agent.replace(system="Be brief."), "Go")


def pausing(size, paused_tool, decision):
    def work(mode):
        agent = Agent([paused_tool], client=calling(size))
        start, decisions = "Go", None
        for _ in range(size):
            try:
                mode.run(agent, start, decisions=decisions)
            except ApprovalRequired as pause:
                start, decisions = pause.transcript, {pause.calls[0].id: decision}
        expecting("done", agent, start, decisions=decisions)(mode)

    return work


@job(20)
def approvals_with_edits(size):
    yield pausing(size, tool(echo, needs_approval=True), Allow(arguments={"text": "edited"}))


@job(20)
def external_results(size):
    yield pausing(size, tool(echo, external=True), Result("from the browser"))


@job(100)
def runs_ended_by_a_tool(size):
    agent = Agent([tool(echo, ends_run=True)], client=calling(10**9))
    yield lambda mode: [expecting("hello", agent, "Go")(mode) for _ in range(size)]


@job(100)
def handoffs(size):
    def work(mode):
        client = Model(lambda n: call(("billing", "lead")[n % 2]) if n < size else "done")
        lead = Agent(client=client, name="lead", max_iterations=10**6)
        billing = Agent([lead.as_handoff("For the rest.")], client=client, name="billing")
        expecting("done", lead.replace(tools=[billing.as_handoff("For invoices.")]), "Go")(mode)

    yield work


@job(100)
def sub_agent_calls(size):
    def work(mode):
        helper = Agent(client=calling(0), name="helper").as_tool("Helps.")
        agent = Agent([helper], client=calling(size, "helper", task="Go"), max_iterations=10**6)
        expecting("done", agent, "Go")(mode)

    yield work


@job(100)
def messages_sent_to_a_run(size):
    def steer(text: str) -> str:
        return store.send(current_call().context.conversation_id, text)

    with temporary("store.db") as path, SQLiteStore(path) as store:
        yield rounds_with(size, [tool(steer, name="echo")], store=store)


@job(1000)
def progress_events(size):
    def report(text: str) -> str:
        for number in range(size):
            current_call().emit(number)
        return text

    yield rounds_with(1, [tool(report, name="echo")])


class Item(BaseModel):
    name: str
    cents: int


@job(1000)
def partial_output_items(size):
    text = json.dumps({"value": [{"name": "tea", "cents": number} for number in range(size)]})
    agent = Agent(client=Model(lambda number: text))
    yield expecting(text, agent, "Go", output_type=list[Item])


@job(20)
def output_corrections(size):
    def work(mode):
        client = Model(lambda number: json.dumps({"name": "tea", "cents": number}))
        check = hook(check_output=lambda self, output: Deny("No.") if output.cents < size else None)
        options = LoopOptions(output_corrections=size)
        agent = Agent(client=client, hooks=[check], loop_options=options, max_iterations=10**6)
        assert mode.run(agent, "Go", output_type=Item).output.cents == size

    yield work


def chat_of(turns):
    transcript = Transcript()
    for number in range(turns):
        transcript.apply(Message.from_prompt(f"Question {number}?", metadata={"turn": number}))
        transcript.apply(Message(role="assistant", content=[TextPart(text=task.FILLER[:400])]))
    return transcript


@job(100)
def turns_before_a_fork(size):
    transcript, agent = chat_of(size), Agent(client=calling(0))
    yield lambda mode: mode.run(agent, transcript.fork(transcript.messages[-2].id))


@job(100)
def turns_before_a_stored_turn(size):
    with (
        temporary("store.db") as path,
        SQLiteStore(path) as store,
        scripted(chat_reply(task.FILLER[:400])) as url,
        agent_at(url, (), store=store) as agent,
    ):
        for number in range(size):
            agent.run(f"Question {number}?", conversation_id="chat")
        yield lambda mode: mode.run(agent, "And then?", conversation_id="chat")


@job(200)
def rounds_with_compaction(size):
    def answer(request):
        more = next(numbers) % (size + 1) < size
        usage = {"prompt_tokens": len(request.body) // 4, "completion_tokens": 5}
        wanted = call("search", key="k", size=1000) if more else "done"
        return chat_reply(wanted, usage=usage)(request)

    numbers = count()
    with scripted(answer) as url, agent_at(url, hooks=[Compaction(20_000)]) as agent:
        yield expecting("done", agent, "Go")


def record(mode, path, size):
    agent = Agent([echo], client=Recorder(calling(size), path), max_iterations=10**6)
    expecting("done", agent, "Go")(mode)


@job(100)
def calls_recorded(size):
    with temporary("recording.json") as path:
        yield lambda mode: record(mode, path, size)


@job(100)
def calls_replayed(size):
    def work(mode):
        if not path.exists():
            record(mode, path, size)
        expecting("done", Agent([echo], client=Replay(path), max_iterations=10**6), "Go")(mode)

    with temporary("recording.json") as path:
        yield work


@job(200)
def runs_in_a_batch(size):
    def work(mode):
        assert all_at_once(mode, agent, "Go", size) == ["done"] * size

    with scripted(BatchApis(messages_reply("done"))) as url:
        env = {"ANTHROPIC_API_KEY": task.KEY, "ANTHROPIC_BASE_URL": url}
        agent = Agent(client=Batched(build_client(Settings.from_env(env)), max_items=size))
        yield work
