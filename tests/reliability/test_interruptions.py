"""Runs are interrupted at any event or instant, then saved, loaded and resumed until they end."""

import asyncio
import dis
import gc
import resource
import signal
import sys
import time
from collections import Counter, defaultdict
from contextlib import contextmanager
from functools import partial
from itertools import count, product
from random import Random

import pytest
from agentloop_sqlite import SQLiteStore
from scenes import chat_env, results

from agentloop import Agent, ApprovalRequired, Settings, Transcript, build_client, hookimpl
from agentloop.errors import LoopBudgetExceeded, StoreError
from agentloop.testing import MODES, Reply
from agentloop.transcript import OUTCOME_UNKNOWN, Message, final_text

from . import shop

pytestmark = pytest.mark.lengthy

WAYS = [
    (mode, way)
    for mode, way in product(MODES, ["exception", "ctrl-c", "deadline", "cancel", "abandon"])
    if (mode.is_async or way != "cancel") and (mode.streamed or way != "abandon")
]
EVERY_TOOL = [["email", "charge", "lookup"], ["refund", "migrate"]]
TOKENS_A_REPLY = 15
SOAK = [pytest.mark.soak, pytest.mark.timeout(1800)]


class Oops(Exception):
    pass


ENDINGS = (
    Oops,
    KeyboardInterrupt,
    asyncio.CancelledError,
    LoopBudgetExceeded,
    ApprovalRequired,
    StoreError,
)


def limit_file_size(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


class World:
    """The server, the clock and the store, which all conversations of a test share."""

    def __init__(self, server, client, store):
        self.server, self.client, self.store = server, client, store
        self.skipped_seconds = 0
        self.numbers = count()
        self.served = defaultdict(list)
        server.default = self.serve

    def serve(self, request):
        """Every third request of a run fails. The system prompt names the run."""
        served = self.served[request.json["messages"][0]["content"]]
        served.append(len(served) % 3 != 1)
        return shop.answer(request) if served[-1] else Reply("Busy.", 503)


@pytest.fixture(params=["no store", "store"])
def world(request, server, tmp_path, monkeypatch):
    # A shell starts background jobs with SIGINT ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with (
        build_client(Settings.from_env(chat_env(server))) as client,
        SQLiteStore(tmp_path / "agent.db") as store,
    ):
        world, real = (
            World(server, client, store if request.param == "store" else None),
            time.monotonic,
        )
        monkeypatch.setattr(time, "monotonic", lambda: real() + world.skipped_seconds)
        yield world
    signal.signal(signal.SIGINT, handler)


class Attempt:
    """One run, which is interrupted in one `way` at its event number `at`."""

    def __init__(self, world, mode, way=None, at=None):
        self.world, self.mode, self.way, self.at = world, mode, way, at
        self.label = f"run {next(world.numbers)}"
        self.events, self.struck = 0, False
        self.summaries, self.error, self.transcript = [], None, None

    def on_event(self):
        self.events += 1
        if self.events - 1 != self.at:
            return
        self.struck = True
        if self.way == "ctrl-c":
            signal.raise_signal(signal.SIGINT)
        elif self.way == "cancel":
            asyncio.current_task().cancel()
        elif self.way == "deadline":
            self.world.skipped_seconds += 1000
        elif self.way == "full disk":
            limit_file_size(0)

    @property
    def stopped_before_claim(self):
        return self.at == 0 and self.way in ("ctrl-c", "cancel")

    def should_leave(self):
        if self.struck and self.way == "exception":
            raise Oops
        return self.struck and self.way == "abandon"

    def run(self, agent, start, **options):
        options["hooks"] = [Watcher(self)]
        self.transcript = start if isinstance(start, Transcript) else None
        try:
            if self.mode.is_async:
                asyncio.run(self._async(agent, start, options))
            else:
                self._sync(agent, start, options)
        except ENDINGS as error:
            self._keep(error)

    def _keep(self, error):
        self.error = self.error or error
        self.transcript = self.transcript or getattr(error, "transcript", None)

    def _sync(self, agent, start, options):
        if not self.mode.streamed:
            self.transcript = agent.run_result(start, **options).transcript
            return
        with agent.stream(start, **options) as stream:
            self.transcript = stream.transcript
            for _ in stream:
                if self.should_leave():
                    break

    async def _async(self, agent, start, options):
        if not self.mode.streamed:
            try:
                self.transcript = (await agent.arun_result(start, **options)).transcript
            except asyncio.CancelledError as error:  # asyncio.run raises another in its place
                self._keep(error)
                raise
            return
        async with agent.astream(start, **options) as stream:
            self.transcript = stream.transcript
            async for _ in stream:
                if self.should_leave():
                    break


class Watcher:
    def __init__(self, attempt):
        self._attempt = attempt

    @hookimpl
    def on_request(self):
        self._attempt.on_event()

    on_conversation_start = on_text_delta = on_retry = on_response = on_request
    on_tool_start = on_tool_end = on_request

    @hookimpl
    def on_conversation_end(self, summary):
        self._attempt.summaries.append(summary)
        self._attempt.on_event()

    @hookimpl
    def prepare_request(self):
        self._attempt.should_leave()


class Conversation:
    """The state machine. Each `step` is one run from what the last one saved."""

    def __init__(self, world, plan, random):
        self.world, self.plan, self.random = world, plan, random
        self.name = f"c{next(world.numbers)}"
        self.saved, self.decisions, self.finished = None, None, False
        self.approved, self.effects, self.answered, self.summaries = set(), [], set(), []

    def effect(self, answered_before, call_id):
        self.effects.append((call_id, call_id in answered_before))
        return f"did {call_id}"

    def start(self):
        if self.saved is None:
            return shop.prompt_for(self.name, self.plan)
        if self.world.store and self.stored().messages and self.random.random() < 0.5:
            return Transcript()
        return Transcript.model_validate_json(self.saved)

    def stored(self):
        return self.world.store.load(self.name) if self.name in self.world.store else Transcript()

    def run(self, attempt):
        world, start = self.world, self.start()
        if isinstance(start, Transcript):
            known = start if start.messages else self.stored()
            self.answered = {result.call_id for result in results(known)}
        deps = partial(self.effect, frozenset(self.answered))
        agent = Agent(
            shop.TOOLS, client=world.client, system=attempt.label, store=world.store, deps=deps
        )
        attempt.run(agent, start, conversation_id=self.name, decisions=self.decisions)
        if attempt.transcript is not None and attempt.transcript.messages:
            self.saved = attempt.transcript.model_dump_json()
        calls = attempt.error.calls if isinstance(attempt.error, ApprovalRequired) else ()
        self.decisions = {call.id: True for call in calls}
        self.approved |= self.decisions.keys()
        self.finished = [summary.status for summary in attempt.summaries] == ["completed"]

    def step(self, attempt):
        self.run(attempt)
        (summary,) = attempt.summaries
        assert summary == getattr(attempt.error, "summary", summary)
        if not attempt.stopped_before_claim:
            new = {result.call_id for result in results(attempt.transcript)} - self.answered
            assert sum(summary.tool_calls.values()) == len(new)
        self.check_counts(attempt, summary)
        if self.world.store and not attempt.stopped_before_claim:
            assert self.stored() == attempt.transcript
            assert self.world.store.summaries(self.name)[-1] == summary

    def check_counts(self, attempt, summary):
        served = list(self.world.served[attempt.label])
        unseen = summary.iterations + summary.provider_retries - len(served)
        unbilled = sum(served) - summary.usage.total_tokens / TOKENS_A_REPLY
        # Only a request that was under way can be missing on one side.
        cut_short = summary.status in ("cancelled", "deadline_exceeded")
        assert {unseen, unbilled} <= ({0, 1} if cut_short else {0})

    def finish(self, *, exact=True):
        """Resume to the end. If `exact`, no call may be called unknown that in fact never ran."""
        for _ in range(len(self.plan) + 1):
            if not self.finished:
                self.step(Attempt(self.world, self.random.choice(MODES)))
        assert self.finished
        if self.world.store:
            assert self.world.store.conversations(status="running") == []
        transcript = Transcript.model_validate_json(self.saved)
        assert transcript.started_calls == []
        assert final_text(transcript) == shop.expected_answer(
            [r.content for r in results(transcript)]
        )
        assert not any(was_answered for _, was_answered in self.effects)
        times = Counter(call_id for call_id, _ in self.effects)
        for result in results(transcript):
            assert result.content in (f"did {result.call_id}", OUTCOME_UNKNOWN)
            assert result.tool_name != "refund" or result.call_id in self.approved
            if result.tool_name == "lookup":
                assert times[result.call_id] >= 1
                assert not result.is_error
            elif exact or not result.is_error:
                assert times[result.call_id] == 1, result
            else:
                assert times[result.call_id] <= 1


def interrupt_at(world, mode, way, at):
    """Interrupt at an event, counted across pauses for approval. False if there are fewer."""
    conversation = Conversation(world, EVERY_TOOL, Random(at))
    while not conversation.finished:
        conversation.step(attempt := Attempt(world, mode, way, at))
        if attempt.struck:
            break
        at -= attempt.events
    conversation.finish()
    return attempt.struck


@pytest.mark.parametrize("every_way", [False, pytest.param(True, marks=SOAK)])
def test_a_run_can_be_interrupted_at_every_event(world, every_way):
    for mode, way in WAYS:
        first, stride = (0, 1) if every_way else (WAYS.index((mode, way)) % 7, 7)
        events = count(first, stride)
        last = next(at for at in events if not interrupt_at(world, mode, way, at))
        assert last > 20


@pytest.mark.parametrize("seeds", [15, pytest.param(1000, marks=SOAK)])
def test_a_conversation_survives_a_series_of_interruptions(world, seeds):
    for random in map(Random, range(seeds)):
        conversation = Conversation(world, shop.make_plan(random), random)
        for _ in range(6):
            if not conversation.finished:
                conversation.step(Attempt(world, *random.choice(WAYS), random.randrange(12)))
        conversation.finish()


def looks_for_signals(frame):
    """The profiler also reports a call where Python does not: after an await, and on a throw."""
    operation, argument = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    return dis.opname[operation] == "RESUME" and argument & 3 < 2


class Signalled(Attempt):
    """Gets SIGINT at an instant where Python looks for signals: as a call begins or ends."""

    def __init__(self, world, mode, instant):
        super().__init__(world, mode)
        self.instant, self.instants = instant, 0

    def _profile(self, frame, event, argument):
        ours = frame.f_globals.get("__name__", "").startswith("agentloop")
        if ours and (event == "c_return" or (event == "call" and looks_for_signals(frame))):
            self.instants += 1
            if self.instants == self.instant:
                signal.raise_signal(signal.SIGINT)

    @contextmanager
    def _profiled(self):
        gc.disable()  # Python drops an exception that is raised in a finaliser
        sys.setprofile(self._profile)
        try:
            yield
        finally:
            sys.setprofile(None)
            gc.enable()

    def _sync(self, *arguments):
        with self._profiled():
            super()._sync(*arguments)

    async def _async(self, *arguments):
        with self._profiled():
            await super()._async(*arguments)


# A socket or coroutine that is changing hands at that instant is left to the garbage collector.
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited:RuntimeWarning")
@pytest.mark.filterwarnings("ignore:unclosed <socket:ResourceWarning")
@pytest.mark.parametrize("signals", [20, pytest.param(1000, marks=SOAK)])
def test_ctrl_c_at_any_instant_leaves_a_conversation_that_finishes(world, signals):
    plan, instants = [["email", "charge", "lookup"], ["migrate"]], {}
    for mode in MODES * 2:  # the first time includes what is done only once
        Conversation(world, plan, Random(0)).run(whole := Signalled(world, mode, None))
        instants[mode] = whole.instants
    for random in map(Random, range(signals)):
        conversation, mode = Conversation(world, plan, random), random.choice(MODES)
        # Ctrl-C can come as the call returns, so only a transcript of one's own is sure to be kept.
        prompt = Message.from_prompt(shop.prompt_for(conversation.name, plan))
        conversation.saved = Transcript(messages=[prompt]).model_dump_json()
        conversation.run(attempt := Signalled(world, mode, random.randrange(instants[mode]) + 1))
        assert len(attempt.summaries) <= 1
        conversation.finish(exact=False)
    del attempt
    gc.collect()


@pytest.mark.parametrize("world", ["store"], indirect=True)
@pytest.mark.parametrize("stride", [5, pytest.param(1, marks=SOAK)])
def test_a_full_disk_stops_the_run_before_its_next_effect(world, mode, stride):
    usual, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    for at in range(MODES.index(mode) % stride, 16, stride):
        conversation = Conversation(world, [["email", "charge", "migrate"], ["charge"]], Random(at))
        try:
            conversation.run(attempt := Attempt(world, mode, "full disk", at))
        finally:
            limit_file_size(usual)
        assert "disk may be full" in str(attempt.error)
        assert [(s.status, s.error_type) for s in attempt.summaries] == [("error", "StoreError")]
        stored = conversation.stored()
        on_record = {*stored.started_calls, *(result.call_id for result in results(stored))}
        assert {call_id for call_id, _ in conversation.effects} <= on_record
        conversation.finish()
