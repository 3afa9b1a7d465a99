"""Asks the model, and puts its reply in the transcript if the reply is fit to keep.

Every attempt that reports usage is charged, whatever becomes of its reply.
"""

from contextlib import aclosing
from typing import Literal, cast

from agentloop import events
from agentloop.errors import Blocked, ContextLengthExceeded, LoopBudgetExceeded, ProviderError
from agentloop.hooks import PrepareRequest, Recover
from agentloop.loop._early import EarlyStarts
from agentloop.loop._partial import PartialAnswer
from agentloop.loop._plan import Plan
from agentloop.loop._request import MAX_OUTPUT_TOKENS, RequestBuilder, offer_of
from agentloop.loop._run import Run
from agentloop.loop._runtime import Cancelled
from agentloop.provider import ModelRequest, ModelResponse, StopReason
from agentloop.summary import ConversationStatus as Status
from agentloop.transcript import Charge, Message, Part, TextPart

COMPACTION_NOTE = "compaction"
"""A hook that shortens requests keeps this note, with "tokens": [before, after] in it."""

OVERFLOW_ADVICE = "To shorten long conversations as they go, add the hook agentloop.Compaction()."


class Turn:
    """One model call. It may leave the messages as they were, to be asked again.

    Attributes:
        early: The calls that were started while the reply arrived.
    """

    early: EarlyStarts | None = None

    def __init__(self, run: Run, plan: Plan) -> None:
        self._run, self._plan = run, plan
        self._shown = events.ShownDeltas()
        self._text: list[str] = []
        self._partial: PartialAnswer | None = None
        self._reported: events.UsageReported | None = None

    async def take(self, requests: RequestBuilder) -> None:
        """Prepare the request, send it, and deal with what comes of it."""
        run = self._run
        draft = requests.build(self._plan)
        request = await self._prepare(draft)
        try:
            response = await self._ask(request)
        except BaseException as error:
            charge = self._end_attempt(error)
            if isinstance(error, Cancelled) and error.requested:
                self._keep_what_was_read(error.unread_characters)
            if isinstance(error, Blocked):
                run.check_time(error)  # a guard that ran out of time has denied
            if isinstance(error, LoopBudgetExceeded | Blocked) or not isinstance(error, Exception):
                raise
            run.emit(events.ModelFailed(error, charge=charge))
            self.take_back()
            await run.announce()
            return await self._recover(request, error)
        if _unusable(response):
            self.take_back()
        if failure := response.failure():
            run.emit(events.ModelFailed(failure))  # its charge came with the response
        await run.announce()
        if failure:
            raise failure
        if _unusable(response) and (draft.max_tokens or MAX_OUTPUT_TOKENS) >= MAX_OUTPUT_TOKENS:
            message = f"The model's reply does not fit in max_tokens={request.max_tokens}."
            raise LoopBudgetExceeded(message, Status.TOKEN_LIMIT)

    def take_back(self) -> None:
        """Tell the reader to drop the deltas of this call, if there were any."""
        for discard in self._shown.take_back():
            self._run.emit(discard)

    async def _prepare(self, draft: ModelRequest) -> ModelRequest:
        run = self._run
        run.check_time()
        run.ledger.check()
        if run.tally.iterations >= run.context.iteration_limit:
            message = f"The run used all of its {run.context.iteration_limit} model calls."
            raise LoopBudgetExceeded(message, Status.ITERATION_LIMIT)
        await run.runtime.save()  # a hook may take long, or call a model
        await run.announce()
        cut_before = run.transcript.notes.get(COMPACTION_NOTE)
        try:
            request = await run.runtime.decide(PrepareRequest(draft))
        except Exception as error:
            run.check_time(error)
            raise
        if (cut := run.transcript.notes.get(COMPACTION_NOTE)) != cut_before:
            if isinstance(cut, dict) and isinstance(sizes := cut.get("tokens"), list):
                run.emit(events.Compacted(*cast(list[int], sizes)))
        run.ledger.check()  # a hook may have called a model
        run.emit(events.RequestPrepared(request))
        await run.announce()
        return request

    async def _ask(self, request: ModelRequest) -> ModelResponse:
        run, response = self._run, None
        if self._plan.starts_early:
            tools, shown = self._plan.tools, request.without_deferred().tools
            offered = {each.name: tools[each.name] for each in shown if each.name in tools}
            self.early = EarlyStarts(run, offered, self._plan.options.parallel_tools)
        self._begin_attempt()
        async with aclosing(run.runtime.ask(request)) as steps:
            async for step in steps:
                if isinstance(step, events.Delta):
                    self._shown.any = True
                    if isinstance(step, events.TextDelta):
                        self._text.append(step.text)
                    await run.runtime.show(step)
                    if self._partial or self.early:
                        await self._look_into(step)
                elif isinstance(step, ModelResponse):
                    await self._let_reader_catch_up(step)
                    response = self._accept(step, request)
                else:
                    await self._follow(step)
        if response is None:
            raise ProviderError("The client gave no response.")
        return response

    async def _look_into(self, delta: events.Delta) -> None:
        if self._partial and isinstance(delta, events.TextDelta):
            if partial := self._partial.add(delta.text):
                await self._run.runtime.show(partial)
        elif self.early and isinstance(delta, events.ToolCallDelta):
            await self.early.follow(delta)

    async def _let_reader_catch_up(self, response: ModelResponse) -> None:
        """Whoever cancels on reading a piece of this reply interrupts it, however fast it came."""
        if self._text:
            self._reported = events.UsageReported(response.provider, response.model, response.usage)
            await self._run.runtime.notify(())
            self._run.runtime.check()

    async def _follow(self, step: events.Step) -> None:
        run = self._run
        if isinstance(step, events.AttemptStarted):
            self._begin_attempt()
        elif isinstance(step, events.UsageReported):
            self._reported = step
        else:
            self.take_back()
            self._forget_text()
            if isinstance(step, events.RetryScheduled):
                charge = self._end_attempt(step.error)
                run.emit(events.RetryScheduled(step.attempt, step.error, charge=charge))
            await run.announce()

    def _keep_what_was_read(self, unread_characters: int) -> None:
        shown = "".join(self._text)
        if (text := shown[: max(len(shown) - unread_characters, 0)]).strip():
            content = (TextPart(text=text),)
            self._run.record(Message(role="assistant", content=content, interrupted=True))

    def _begin_attempt(self) -> None:
        run = self._run
        run.check_time()
        run.ledger.check()
        run.tally.add(events.AttemptStarted(), run.runtime.now())
        self._forget_text()

    def _forget_text(self) -> None:
        output = self._run.output
        self._text, self._partial = [], PartialAnswer(output.wrapped) if output else None

    def _end_attempt(self, error: BaseException) -> Charge | None:
        """Charge what an attempt used before it failed or was cut short."""
        reported, self._reported = self._reported, None
        charge = None
        if isinstance(error, ProviderError) and error.usage:
            charge = self._run.charge(
                error.provider or "", error.model or "", error.usage, "failed"
            )
        elif reported and reported.usage.total_tokens:
            charge = self._run.charge(reported.provider, reported.model, reported.usage, "failed")
        if self.early:
            self.early.keep_only([])
        return charge

    def _accept(self, response: ModelResponse, request: ModelRequest) -> ModelResponse:
        """Count a reply and record it, with nothing in between that could be interrupted."""
        run, discarded = self._run, _unusable(response)
        self._text, self._reported = [], None
        outcome: Literal["kept", "cut", "failed"]
        outcome = "failed" if response.failure() else "cut" if discarded else "kept"
        charge = run.charge(response.provider, response.model, response.usage, outcome)
        if not discarded:
            response = self._with_unique_ids(response.without_stale_origin())
            offer = offer_of(request, response, self._plan, run.transcript.agent)
            if offer != run.transcript.offer:
                run.record(offer)
            run.record(response.to_message())
            if self._partial and (partial := self._partial.read()):
                run.emit(partial)
        if self.early:
            self.early.keep_only([] if discarded else response.tool_calls)
        run.emit(events.ResponseReceived(response, discarded, charge.estimated_cost_usd))
        for stall in () if discarded else run.tally.stalls(response.tool_calls):
            run.emit(stall)
        return response

    def _with_unique_ids(self, response: ModelResponse) -> ModelResponse:
        """Decisions and idempotency keys go by call id, so no two calls may share one."""
        runtime, claimed = self._run.runtime, self.early.claimed if self.early else set()
        content: list[Part] = []
        renamed = False
        for part in response.content:
            if part.type == "tool_call":
                if part.id in claimed:
                    claimed.remove(part.id)
                elif not (part.id.strip() and runtime.claim_call_id(part.id)):
                    part = part.model_copy(update={"id": f"call_{runtime.new_id()}"})
                    renamed = True
            content.append(part)
        return response.model_copy(update={"content": tuple(content)}) if renamed else response

    async def _recover(self, request: ModelRequest, error: Exception) -> None:
        self._run.check_time(error)
        if isinstance(error, ProviderError):
            if await self._run.runtime.decide(Recover(request, error)):
                return
        if isinstance(error, ContextLengthExceeded) and OVERFLOW_ADVICE not in str(error):
            error.args = (f"{error} {OVERFLOW_ADVICE}",)
        raise error


def _unusable(response: ModelResponse) -> bool:
    """A failed reply, or one cut off before any text or with a call that may be half written."""
    if response.stop_reason is StopReason.MAX_TOKENS:
        return bool(response.tool_calls) or not response.text.strip()
    return response.stop_reason is StopReason.ERROR
