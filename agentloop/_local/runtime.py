"""Carries out a run in this process: the loop's `Runtime`, on a client, hooks and a store."""

import os
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from agentloop import events
from agentloop._local.deciding import Notebook, decide, in_scope
from agentloop._local.family import Family, LocalScope, ParentLink
from agentloop._local.late_usage import count_late_usage
from agentloop._local.screening import screened, screened_as_result, screened_whole
from agentloop._local.setup import Setup
from agentloop._local.storing import in_store
from agentloop._local.tool_job import LocalToolJob
from agentloop.client import Steps
from agentloop.decisions import Deny
from agentloop.errors import ConfigurationError, StoreError
from agentloop.hooks import QUESTIONS, AfterResponse, BeforePrompt, Question, Registry
from agentloop.hooks._dispatch import Hooks
from agentloop.loop import NO_PRICE, Cancelled, Plan, ToolJob, admitted
from agentloop.provider import ModelRequest, ModelResponse, ToolSchema, Usage
from agentloop.record import well_formed
from agentloop.summary import ConversationSummary
from agentloop.tools import AnyTool, CheckedCall, search_tool
from agentloop.transcript import Message, Offer, Prompt, ToolCallPart, ToolResultPart
from agentloop.waiting import Waiter, drive

Answer = TypeVar("Answer")

_STREAMED_ONLY = events.DeltasDiscarded, events.PartialOutput
_BEFORE_SIDE_EFFECTS = events.RequestPrepared, events.ToolStarted


class _Active(NamedTuple):
    """The agent that has the conversation, with the deps and hooks that are then in force."""

    setup: Setup
    deps: object
    hooks: Hooks


class LocalRuntime:
    """One run's surroundings, and the handle on it: a `Runtime` and a `LiveRun`."""

    def __init__(self, family: Family, setup: Setup, registry: Registry, deps: object) -> None:
        self.family, self._setup, self._registry, self._deps = family, setup, registry, deps
        self._journal, self._waiter = family.journal, family.call.waiter
        self.record, self.claim_call_id = family.journal.record, family.claim_call_id
        self.now = time.monotonic
        self._notebook = Notebook(family.journal)
        self._members: dict[Setup, _Active] = {}
        self._plans: dict[Setup, Plan] = {}
        self._active = self._member(setup)
        self._tools = setup.tools
        self._ending_jobs: list[LocalToolJob] = []
        self._stop: BaseException | None = None

    @property
    def deadline(self) -> float:
        return self.family.deadline

    def set_deadline(self, deadline: float) -> None:
        self.family.call.deadline = deadline

    @property
    def hook_names(self) -> Collection[str]:
        return self._active.hooks.bound.keys()

    def new_id(self) -> str:
        return new_id()

    def check(self) -> None:
        self._check_stop()
        self._journal.check()

    def _check_stop(self) -> None:
        if stop := self._stop:
            if isinstance(stop, Cancelled) and stop.requested and self.family.outbox:
                stop.unread_characters += self.family.outbox.withdraw_text()
            raise stop
        if self.family.above and self.family.above.scope.cancelled:
            raise Cancelled

    # Opening, saving and closing

    def hold(self) -> None:
        self._journal.hold()
        self._waiter.interrupt = self._check_stop
        if self.family.above:
            self._journal.followers.append(self.family.above.follow)
        self._active = self._member(self._setup.member(self._journal.transcript.agent))

    async def open(self) -> None:
        current = self._journal.transcript
        if writer := self.family.writer:
            opening = partial(writer.open, current.working_copy())
            current = await in_store(writer, opening, self._waiter, self.deadline)
            self._journal.followers.append(writer.unsaved.append)
        self._journal.go_on_from(current)
        self._active = self._member(self._setup.member(current.agent))

    async def ready(self) -> None:
        self._check_prices()
        self._journal.takes_messages = True
        if self.family.writer:
            self.family.writer.listen(self)
        if outbox := self.family.outbox:
            outbox.is_open = True
            await outbox.hand_over(self.deadline)
        await count_late_usage(self.family, self._setup, self.estimate_cost)

    async def save(self) -> None:
        await self._save(self._waiter)

    async def _save(self, waiter: Waiter) -> None:
        for writer in self.family.writers:
            if writer.unsaved:
                await in_store(writer, writer.flush, waiter, self.deadline)

    async def close_inbox(self) -> bool:
        self.check()
        return self._journal.close_inbox()

    async def close(
        self, summarise: Callable[[StoreError | None], ConversationSummary], patient: bool
    ) -> None:
        family = self.family
        self._waiter.interrupt = self._waiter.meanwhile = self._stop = None
        try:
            if family.abandoned and not family.ended:
                await family.wind_down()
        finally:
            self._journal.release()
            family.ended, family.abandoned = True, []
            if family.above:
                family.above.end()
            if writer := family.writer:
                closing = partial(writer.close, summarise)
                await in_store(writer, closing, self._waiter, self.deadline if patient else 0)

    # The handle

    def send(self, prompt: Prompt) -> None:
        drive(self.deliver(prompt, self._waiter.for_thread()))

    async def deliver(self, prompt: Prompt, waiter: Waiter) -> None:
        message = Message.from_prompt(prompt)
        if not self._journal.transcript.has_message(message.id):
            self._journal.check_takes_messages()
            question = BeforePrompt(Message.from_prompt(message, id=message.id or new_id()))
            verdict = await decide(question, self.family, self._active.hooks, waiter)
            self._journal.queue(admitted(verdict))
        await self._save(waiter)

    def cancel(self) -> None:
        self.stop(Cancelled(requested=True))

    def stop(self, reason: BaseException) -> None:
        """Have the run raise `reason`, wherever it waits."""
        if self._stop is None and not self.family.ended:
            self._stop = reason
            self._waiter.wake()
            if self.family.outbox:
                self.family.outbox.on_stop()

    # Events

    async def notify(self, news: Sequence[events.Event]) -> None:
        family, hooks, outbox = self.family, self._active.hooks, self.family.outbox
        if not (hooks.bound or family.reader):
            return
        unfinished, endings = [], []
        # Every plain watcher is called before anything is awaited, so no cancellation skips one.
        for event in news:
            if isinstance(event, events.ConversationEnded):
                endings = hooks.watch(event)  # a stream yields it itself, once it has the result
            elif family.reader or not isinstance(event, _STREAMED_ONLY):
                unfinished += hooks.watch(event)
                if outbox:
                    outbox.put(event)
            if family.above:
                family.above.forward(event)
        try:
            if unfinished:
                await family.watchers.run(unfinished, self.deadline)
        finally:
            if endings:
                await family.watchers.end(endings)
        if family.ended:
            return
        if outbox:
            required = bool(news) and isinstance(news[-1], _BEFORE_SIDE_EFFECTS)
            await outbox.hand_over(self.deadline, required=required)
        if (above := family.above) and (reader := above.reader):
            await reader.wait_for_room(self._waiter, lambda: not above.reader)

    async def show(self, delta: events.Delta | events.PartialOutput) -> None:
        family, hooks, outbox = self.family, self._active.hooks, self.family.outbox
        if hooks.bound and family.reader and (unfinished := hooks.watch(delta)):
            await family.watchers.run(unfinished, self.deadline)
        if outbox:
            outbox.put(delta)
            if outbox.is_due():
                await outbox.hand_over(self.deadline)
        if family.above:
            family.above.forward(delta)

    # The active agent

    def _member(self, setup: Setup) -> _Active:
        if setup not in self._members:
            above, sources = self.family.above, [(self._registry, self._deps)]
            deps = self._deps if setup is self._setup or setup.deps is None else setup.deps
            if setup is not self._setup:
                deciding = setup.hooks.keys() & {"estimate_cost", *QUESTIONS}
                sources.append(({name: setup.hooks[name] for name in deciding}, deps))
                setup.check_deps(deps)
            hooks = Hooks(
                self.family.context,
                self._notebook,
                sources,
                above.scope.inherited_hooks if above else None,
            )
            self._members[setup] = _Active(setup, deps, hooks)
        return self._members[setup]

    async def plan(self, agent: str | None) -> Plan:
        self._active = setup, deps, _ = self._member(self._setup.member(agent))
        if (plan := self._plans.get(setup)) is None:
            self._check_prices()
            plan = await self._with_system(setup.plan)
        tools, switched_off = setup.tools_for(deps)
        self._tools = tools
        if tools is not plan.tools and list(tools.items()) != list(plan.tools.items()):
            schemas = tuple(tool.schema for tool in tools.values())
            plan = Plan(tools, plan.template.model_copy(update={"tools": schemas}), plan.options)
        if switched_off != plan.switched_off:
            plan = plan._replace(switched_off=switched_off)
        self._plans[setup] = plan
        return plan

    async def _with_system(self, plan: Plan) -> Plan:
        setup, deps, hooks = self._active
        if not callable(setup.system):
            return plan
        text = await in_scope(partial(setup.system, deps), self.family, hooks, self._waiter)
        if not isinstance(text, str | None):
            raise ConfigurationError(f"system must return text or None: got {type(text).__name__}.")
        template = plan.template.model_copy(update={"system": text and well_formed(text)})
        return plan._replace(template=template)

    async def decide(self, question: Question[Answer]) -> Answer:
        return await decide(question, self.family, self._active.hooks, self._waiter)

    # Model calls

    def _check_prices(self) -> None:
        for client in (
            self._active.setup.client.members() if self.family.ledger.needs_prices else ()
        ):
            trial = Usage(input_tokens=1, output_tokens=1, host=client.host)
            price = self._active.hooks.estimate_cost(client.name, client.model, trial)
            if not client.reports_cost and price is None:
                raise ConfigurationError(NO_PRICE.format(f"{client.name}:{client.model}"))

    def estimate_cost(self, provider: str, model: str, usage: Usage) -> float | None:
        setup, _, hooks = self._active
        if "estimate_cost" not in hooks.bound:
            return None
        # The name that was asked for comes first: servers answer under dated or internal ones.
        asked = [client.model for client in setup.client.members() if client.name == provider]
        for name in dict.fromkeys([*(asked if len(asked) == 1 else ()), model]):
            if (cost := hooks.estimate_cost(provider, name, usage)) is not None:
                return cost
        return None

    def ask(self, request: ModelRequest) -> Steps:
        (setup, _, hooks), call = self._active, self.family.call
        call.stream = self.family.reader is not None
        if AfterResponse.hook in hooks.bound or self._guarded_caller():
            return screened(setup.client, request, call, partial(self._guard_reply, request))
        call.stream = call.stream or self._plans.get(setup, setup.plan).starts_early
        return setup.client.ask(request, call)

    def _guarded_caller(self) -> ParentLink | None:
        """The link to the tool call that started this run, if `after_tool` guards cover that."""
        above = self.family.above
        return above if above and above.scope.is_guarded else None

    async def _guard_reply(
        self, request: ModelRequest, reply: ModelResponse
    ) -> ModelResponse | Deny:
        last = self._journal.transcript.messages[-1]
        verdict = await screened_whole(reply, last, lambda whole: self.decide(AfterResponse(whole)))
        if (above := self._guarded_caller()) and not isinstance(verdict, Deny):
            return await screened_as_result(verdict, request, above, self._waiter)
        return verdict

    # Tool calls

    async def check_call(self, call: ToolCallPart) -> CheckedCall:
        return self._tools[call.tool_name].check(call)

    def start_tool(self, checked: CheckedCall, deadline: float) -> ToolJob:
        (_, deps, hooks), call, keywords = self._active, checked.call, checked.keywords
        tool: AnyTool = self._tools[call.tool_name]
        if tool.deps_parameter and deps is not None:
            keywords = keywords | {"deps": deps}
        if tool is search_tool:
            keywords = keywords | {"among": self._searchable()}
        scope = LocalScope(self.family, hooks, call, deadline, delegates=tool.delegates)
        job = LocalToolJob(tool, call, keywords, scope)
        if tool.ends_run:
            self._ending_jobs.append(job)
        return job

    def _searchable(self) -> list[ToolSchema]:
        """The deferred tools that are on, and that no hook took out of the last request."""
        offer = self._journal.transcript.offer or Offer()
        offered = self._tools if offer.tools is None else {*offer.tools, *offer.deferred}
        return [tool.schema for name, tool in self._tools.items() if tool.defer and name in offered]

    async def wait(self, jobs: Collection[ToolJob], deadline: float) -> None:
        await self._waiter.until(lambda: any(job.done for job in jobs), deadline)

    def value_of(self, result: ToolResultPart) -> Any:
        """A guard's change, or a change of process, leaves only the result to read it from."""
        for job in self._ending_jobs:
            if job.value and job.value[0] == result:
                return job.value[1]
        return self._tools[result.tool_name].output_of(result)


def new_id() -> str:
    """A random id for a conversation, a message or a call."""
    return os.urandom(12).hex()
