"""Seeded conversations with features in combination, in one process and in many.

Each is tried three times: straight through; with every step on a new agent, from saved state; and
with crashes and cancellations in the middle of steps.
"""

import asyncio
from contextlib import ExitStack
from random import Random

import pytest
from agentloop_sqlite import SQLiteStore

from agentloop import ApprovalRequired, Transcript, events
from agentloop.errors import LoopBudgetExceeded, RunCancelled
from agentloop.testing import MODES

from .batches import batch_api
from .world import CANARY, Answer, Crash, Script, World, decide, make_agent

# With these, some calls are not in a batch, or a stopped run's batch is never gone back to.
NOT_ALL_COLLECTED = {"fallback", "summariser", "limits", "forks", "by hand"}


class Straight:
    """One agent, and one transcript in memory."""

    def __init__(self, world, random, store):
        self.world, self.random, self.store = world, random, store
        self.agent, self.transcript = make_agent(self.world, store), Transcript()
        self.spent, self.seen, self.endings = 0, [], []
        self.spent_before_fork = 0

    def converse(self):
        for task in self.world.script.prompts:
            leak = CANARY if self.world.has("content guards") else ""
            is_fork = self.world.has("forks") and task == "t1"
            if is_fork:
                self.spent_before_fork, self.transcript = self.spent, self.transcript.fork()
                self.world.conversation_id = "fork"
            self.endings.append(self.answer(f"Do task {task} {leak}", is_fork))

    def answer(self, prompt, is_fork):
        decisions, self.crashed = None, False
        for _ in range(200):
            self.next_process()
            is_stored = self.store and not (prompt and is_fork)
            start = Transcript() if is_stored else self.transcript
            if prompt and is_stored:
                start = prompt
            elif prompt:
                start.add_user_message(prompt)
            prompt = None
            try:
                if result := self.run(start, decisions):
                    return result.summary.status, result.text, result.output
            except ApprovalRequired as pause:
                decisions = dict(map(decide, pause.calls))
                continue
            except LoopBudgetExceeded as error:
                return error.status
            except (Crash, RunCancelled) as error:
                self.crashed = isinstance(error, Crash)
            waiting = {call.id for call in self.transcript.waiting_calls()}
            decisions = {key: value for key, value in (decisions or {}).items() if key in waiting}
        raise AssertionError("The conversation makes no progress.")

    def run(self, start, decisions):
        mode, agent = self.random.choice(MODES), self.agent
        options = {"conversation_id": self.world.conversation_id, "decisions": decisions}
        options["output_type"] = Answer if self.world.has("typed output") else None
        crashed, self.crashed = self.crashed, False
        try:
            if crashed and self.can_recover():
                outcome = self.recover(mode, options)
            elif not (mode.streamed or self.world.has("steering")):
                outcome = mode.run(agent, start, **options)
            elif mode.is_async:
                self.world.stream = outcome = agent.astream(start, **options)
                asyncio.run(self.read_async(outcome))
            else:
                self.world.stream = outcome = agent.stream(start, **options)
                with outcome:
                    any(map(self.leaves_at, outcome))
        except BaseException as error:
            outcome = error
            raise
        finally:
            self.spent += outcome.summary.spent.tokens
            self.transcript = outcome.transcript
        return getattr(outcome, "result", outcome) if outcome.summary.succeeded else None

    def can_recover(self):
        """A recovered run has no stream to steer it through."""
        needs_stream = self.world.has("steering") and not self.world.has("through the store")
        return self.store and self.world.has("recovery") and not needs_stream

    def recover(self, mode, options):
        if mode.is_async:
            outcomes = asyncio.run(self.agent.arecover(lambda info: options))
        else:
            outcomes = self.agent.recover(lambda info: options)
        if isinstance(outcome := outcomes[options["conversation_id"]], Exception):
            raise outcome
        return outcome

    async def read_async(self, stream):
        async with stream:
            async for event in stream:
                if self.leaves_at(event):
                    break

    def next_process(self):
        pass

    def leaves_at(self, event):
        self.seen.append(event)
        return False


class Stepwise(Straight):
    """Each process takes one step: a model call, also a sub-agent's, or the start of a tool."""

    def next_process(self):
        self.agent = make_agent(self.world, self.store)
        self.transcript = Transcript.model_validate_json(self.transcript.model_dump_json())
        self.steps, self.running = 0, set()
        self.world.before_request = self.before_request

    def before_request(self):
        self.steps += 1
        if self.steps > 1:
            raise Crash

    def leaves_at(self, event):
        super().leaves_at(event)
        if isinstance(event, events.ToolFinished):
            self.running.discard(event.call.id)
        if isinstance(event, events.ToolStarted) and event.call.tool_name != "helper":
            if self.steps and not self.running:
                return True
            self.steps += 1
            self.running.add(event.call.id)
        return False


class Rough(Stepwise):
    """Processes stop anywhere, even between a side effect and its record."""

    def next_process(self):
        super().next_process()
        self.world.after_effect = self.before_request

    def before_request(self):
        if self.random.random() < 0.15:
            raise Crash

    def leaves_at(self, event):
        self.seen.append(event)
        if self.random.random() < 0.02:
            self.world.stream.cancel()
        return self.random.random() < 0.02


def attempt(kind, seed, folder):
    random = Random(seed)
    script = Script.draw(random)
    with ExitStack() as stack:
        path = folder / f"{kind.__name__}.db"
        store = stack.enter_context(SQLiteStore(path)) if "store" in script.features else None
        world = World(script, store=store)
        if world.has("batches"):
            world.client_for = stack.enter_context(batch_api())
        tried = kind(world, random, store)
        tried.converse()
        if store:
            assert store.load(world.conversation_id) == tried.transcript
    return tried


def check(tried):
    world = tried.world
    assert set(world.times_run().values()) <= {1}
    for name, call_id, cents in world.effects:
        assert (call_id, cents) in world.guarded
        assert not world.unseen[call_id]
        assert name not in ("wipe", "admin", "locate")
        if name in ("refund", "transfer"):
            assert (call_id[-1], cents) in (("0", 900), ("2", 5))
        assert name != "pay" or cents == 100
    assert CANARY not in repr([world.requests, tried.seen, tried.transcript.model_dump_json()])
    assert tried.spent - tried.spent_before_fork == tried.transcript.usage.total_tokens


@pytest.mark.parametrize(
    "seeds",
    [
        *([seed] for seed in range(4)),
        *(pytest.param([seed], marks=pytest.mark.lengthy) for seed in range(4, 24)),
        pytest.param(range(24, 500), marks=pytest.mark.soak),
    ],
    ids=lambda seeds: str(seeds[0]),
)
@pytest.mark.timeout(1800)
def test_any_process_can_take_the_next_step(seeds, tmp_path_factory):
    for seed in seeds:
        folder = tmp_path_factory.mktemp("try")
        straight, stepwise, rough = (
            attempt(kind, seed, folder) for kind in (Straight, Stepwise, Rough)
        )
        for tried in (straight, stepwise, rough):
            check(tried)
        assert stepwise.world.requests == straight.world.requests
        assert set(stepwise.world.effects) == set(straight.world.effects)
        assert stepwise.endings == straight.endings
        assert stepwise.spent == straight.spent == straight.world.tokens
        # A reply that was on its way when its run was stopped reported nothing to count.
        assert rough.spent <= rough.world.tokens
        if rough.world.has("batches") and not rough.world.script.features & NOT_ALL_COLLECTED:
            assert rough.spent == rough.world.tokens
        assert not any(
            CANARY.encode() in file.read_bytes() for file in folder.iterdir() if file.is_file()
        )
