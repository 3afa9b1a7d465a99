"""Times the PostgreSQL store beside its peers', on one server and the same conversation.

Each library's own loop drives its store, with a scripted model. The time is that spent within the
store's methods. The bytes are the growth of PostgreSQL's write-ahead log.
"""

import asyncio
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial, wraps
from inspect import iscoroutinefunction
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from tempfile import TemporaryDirectory

os.environ.update(LANGSMITH_TRACING="false", OPENAI_AGENTS_DISABLE_TRACING="1")
sys.path.append(str(Path(__file__).parents[1] / "support"))

import agents
from agentloop_postgres import PostgresStore
from agentloop_sqlite import SQLiteStore
from agents.extensions.memory import SQLAlchemySession
from agents.testing import ScriptedModel, assistant_message, function_call
from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langgraph.checkpoint.postgres import PostgresSaver
from postgres_server import postgres_server

from agentloop import Agent
from agentloop.summary import ConversationContext, ConversationSummary
from agentloop.testing import FakeClient, call
from agentloop.transcript import ToolStart

ROUNDS, RESULT_CHARACTERS, REPEATS = 200, 2000, 3
PROSE = " ".join(" ".join(topics.values()).split())  # real text, which compresses as results do


def look_up(page: int) -> str:
    """Read a page."""
    start = random.Random(page).randrange(len(PROSE) - RESULT_CHARACTERS)
    return PROSE[start : start + RESULT_CHARACTERS]


def script(turns):
    """The model's replies: the page that it asks for, or None for its answer."""
    return [page for turn in range(turns) for page in (*range(turn, ROUNDS, turns), None)]


def timed(target, spans, *names):
    """Have each of these methods add its duration to `spans`."""

    @contextmanager
    def span():
        began = time.perf_counter()
        yield
        spans.append(time.perf_counter() - began)

    def wrap(method):
        async def awaiting(*arguments, **options):
            with span():
                return await method(*arguments, **options)

        return wraps(method)(awaiting) if iscoroutinefunction(method) else span()(method)

    for name in names:
        setattr(target, name, wrap(getattr(target, name)))
    return target


@contextmanager
def ours(url, name, turns, spans):
    replies = ["Done." if page is None else call("look_up", page=page) for page in script(turns)]
    with PostgresStore(url) as store:
        claim = timed(store, spans, "claim").claim
        store.claim = lambda context: timed(claim(context), spans, "append", "release")
        agent = Agent([look_up], client=FakeClient(*replies), store=store, max_iterations=1000)
        yield lambda: agent.run("Read on.", conversation_id=name)
        assert len(store.load(name).messages) == 2 * (ROUNDS + turns)


@contextmanager
def openai_agents(url, name, turns, spans):
    replies = [
        [assistant_message("Done.", item_id=f"message_{number}")]
        if page is None
        else [function_call("look_up", {"page": page}, call_id=f"call_{page}")]
        for number, page in enumerate(script(turns))
    ]
    tools = [agents.function_tool(look_up)]
    agent = agents.Agent(name="bench", model=ScriptedModel(replies), tools=tools)
    url = url.replace("postgresql", "postgresql+asyncpg")
    session = SQLAlchemySession.from_url(name, url=url, create_tables=True)
    with asyncio.Runner() as loop:
        loop.run(session.get_items())
        timed(session, spans, "get_items", "add_items")
        run = partial(agents.Runner.run, agent, "Read on.", session=session, max_turns=1000)
        yield lambda: loop.run(run()).final_output
        assert len(loop.run(session.get_items())) == 2 * (ROUNDS + turns)
        loop.run(session.engine.dispose())


class ScriptedChatModel(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


@contextmanager
def langgraph(url, name, turns, spans):
    def reply(page):
        asked = {"name": "look_up", "args": {"page": page}, "id": f"call_{page}"}
        return AIMessage("Done.") if page is None else AIMessage("", tool_calls=[asked])

    config = {"recursion_limit": 1000, "configurable": {"thread_id": name}}
    with PostgresSaver.from_conn_string(url) as saver:
        saver.setup()
        timed(saver, spans, "get_tuple", "put", "put_writes")
        model = ScriptedChatModel(messages=map(reply, script(turns)))
        graph = create_agent(model, [look_up], checkpointer=saver)

        def take_turn():
            # As with the others, each step is stored before the next begins.
            state = graph.invoke({"messages": ["Read on."]}, config, durability="sync")
            return state["messages"][-1].content

        yield take_turn
        assert len(graph.get_state(config).values["messages"]) == 2 * (ROUNDS + turns)


def measure(server, contender, turns):
    """The seconds in the store and in all, and the kB of log."""
    spans, position = [], "SELECT pg_current_wal_insert_lsn() - '0/0'"
    server.execute("CHECKPOINT")
    with contender(server.url, os.urandom(12).hex(), turns, spans) as take_turn:
        [(before,)] = server.execute(position)
        began = time.perf_counter()
        assert {take_turn() for _ in range(turns)} == {"Done."}
        seconds = time.perf_counter() - began
        [(after,)] = server.execute(position)
        return sum(spans), seconds, int(after - before) / 1000


def steps_a_second(store, writers, steps=2000):
    """How many appends of one small entry it commits, from this many threads."""

    def write(name):
        context = ConversationContext(
            conversation_id=name, provider="", model="", iteration_limit=1
        )
        claim = store.claim(context)
        for _ in range(steps // writers):
            claim.append([ToolStart(call_id="call")])
        claim.release(ConversationSummary(**vars(context), status="completed"))

    began = time.perf_counter()
    with ThreadPoolExecutor(writers) as pool:
        list(pool.map(write, [os.urandom(12).hex() for _ in range(writers)]))
    return steps / (time.perf_counter() - began)


def main():
    contenders = ours, openai_agents, langgraph
    chosen = [each for each in contenders if each.__name__ in sys.argv[1:]] or contenders
    with postgres_server() as server, TemporaryDirectory() as folder:
        # Or the vacuuming of one library's tables would count as the next one's bytes.
        server.execute("ALTER SYSTEM SET autovacuum = off")
        server.execute("SELECT pg_reload_conf()")
        print(server.execute("SELECT version()")[0][0])
        for turns in 1, ROUNDS:
            print(f"\n{ROUNDS} rounds in {turns} runs")
            # In turn, so that a change in the machine's load falls on all alike.
            runs = [{each: measure(server, each, turns) for each in chosen} for _ in range(REPEATS)]
            for contender in chosen:
                figures = zip(*(run[contender] for run in runs), strict=True)
                stored, whole, kilobytes = map(median, figures)
                print(f"  {contender.__name__}: {stored:.2f} of {whole:.2f} s, {kilobytes:,.0f} kB")
        print("\nSteps a second, from 1 and from 8 threads")
        for store in PostgresStore(server.url), SQLiteStore(Path(folder, "agent.db")):
            with store:
                rates = [median(steps_a_second(store, n) for _ in range(REPEATS)) for n in (1, 8)]
                print(f"  {type(store).__name__}: {rates[0]:,.0f} and {rates[1]:,.0f}")


if __name__ == "__main__":
    main()
