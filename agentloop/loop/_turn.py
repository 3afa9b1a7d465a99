"""Asks the model, and puts its reply in the transcript if the reply is fit to keep."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from agentloop.errors import ContextLengthExceeded, LoopBudgetExceeded, ProviderError
from agentloop.events import (
    AttemptStarted,
    Event,
    ModelFailed,
    RequestPrepared,
    ResponseReceived,
    ShownDeltas,
    TextDelta,
    ThinkingDelta,
    UsageReported,
)
from agentloop.loop._run import Run
from agentloop.provider import ModelRequest, ModelResponse, StopReason
from agentloop.record import Json
from agentloop.summary import ConversationStatus as Status
from agentloop.transcript import Message, Part

MAX_OUTPUT_TOKENS = 64_000
MAX_RESULT_CHARACTERS = 200_000
OVERFLOW_ADVICE = "To shorten long conversations as they go, add the hook agentloop.Compaction()."


class Turns:
    """The model calls of one run."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._allowance = run.plan.template.max_tokens
        self._sendable: list[Message] = []
        self._call_ids = {call.id for m in run.transcript.messages for call in m.tool_calls}

    async def take(self) -> AsyncGenerator[Event, None]:
        """Make one model call. It may leave the transcript as it was, to be asked again."""
        run, runtime, shown = self._run, self._run.runtime, ShownDeltas()
        request = await self._prepare()
        yield await run.emit(RequestPrepared(request))
        run.check_time()
        run.tally.add(AttemptStarted(), runtime.now())
        response = failure = None
        try:
            async with aclosing(runtime.ask(request)) as steps:
                async for arrived in steps:
                    for step in shown.follow(arrived):
                        if isinstance(step, (TextDelta, ThinkingDelta)):
                            await runtime.notify(step)
                            yield step
                        elif isinstance(step, ModelResponse):
                            response = self._accept(step)
                        elif isinstance(step, AttemptStarted):
                            run.check_time()
                            run.tally.add(step, runtime.now())
                        elif not isinstance(step, UsageReported):
                            yield await run.emit(step)
        except LoopBudgetExceeded:
            raise
        except Exception as error:
            failure = run.note(ModelFailed(error)).error
        for discard in shown.take_back() if response is None or _unusable(response) else ():
            run.note(discard)
        await runtime.save()
        for event in await run.announce():
            yield event
        if response is not None:
            self._judge(response, request)
        else:
            await self._recover(request, failure or ProviderError("The client gave no response."))

    async def _prepare(self) -> ModelRequest:
        run, template = self._run, self._run.plan.template
        run.check_time()
        run.ledger.check()
        if run.tally.iterations >= run.context.iteration_limit:
            message = f"The run used all of its {run.context.iteration_limit} model calls."
            raise LoopBudgetExceeded(message, Status.ITERATION_LIMIT)
        await run.runtime.save()
        # Only the last message of a transcript can change, so the others are prepared once.
        sendable, messages = self._sendable, run.transcript.messages
        if 0 < len(sendable) <= len(messages) and sendable[-1] is not messages[len(sendable) - 1]:
            sendable.pop()
        sendable += map(with_results_cut, messages[len(sendable) :])
        changes: Json = {"messages": tuple(sendable), "max_tokens": self._allowance}
        if run.output:
            changes["output_schema"] = run.output.schema
        if template.tool_choice == "required" and _called_since_prompt(run):
            changes["tool_choice"] = None  # or the model could never answer
        try:
            request = await run.runtime.prepare_request(template.model_copy(update=changes))
        except Exception as error:
            run.check_time(error)
            raise
        run.ledger.check()  # a hook may have called a model
        return request

    def _accept(self, response: ModelResponse) -> ModelResponse:
        """Count a reply and record it, with nothing in between that could be interrupted."""
        run, discarded = self._run, _unusable(response)
        estimate = run.runtime.estimate_cost(response) if response.usage.total_tokens else None
        run.ledger.add(f"{response.provider}:{response.model}", response.usage, estimate)
        if not discarded:
            response = self._with_unique_ids(response)
            run.record(response.to_message())
        run.note(ResponseReceived(response, discarded, estimate))
        for stall in () if discarded else run.tally.stalls(response.tool_calls):
            run.note(stall)
        return response

    def _with_unique_ids(self, response: ModelResponse) -> ModelResponse:
        """Decisions and idempotency keys go by call id, so no two calls may share one."""
        content: list[Part] = []
        renamed = False
        for part in response.content:
            if part.type == "tool_call":
                if not part.id.strip() or part.id in self._call_ids:
                    part = part.model_copy(update={"id": f"call_{self._run.runtime.new_id()}"})
                    renamed = True
                self._call_ids.add(part.id)
            content.append(part)
        return response.model_copy(update={"content": tuple(content)}) if renamed else response

    def _judge(self, response: ModelResponse, request: ModelRequest) -> None:
        if failure := response.failure():
            raise failure
        if not _unusable(response):
            self._allowance = self._run.plan.template.max_tokens
        elif self._allowance is not None and self._allowance < MAX_OUTPUT_TOKENS:
            self._allowance = min(2 * self._allowance, MAX_OUTPUT_TOKENS)
        else:
            message = f"The model's reply does not fit in max_tokens={request.max_tokens}."
            raise LoopBudgetExceeded(message, Status.TOKEN_LIMIT)

    async def _recover(self, request: ModelRequest, error: Exception) -> None:
        self._run.check_time(error)
        if isinstance(error, ProviderError) and await self._run.runtime.recover(request, error):
            return
        if isinstance(error, ContextLengthExceeded) and OVERFLOW_ADVICE not in str(error):
            error.args = (f"{error} {OVERFLOW_ADVICE}",)
        raise error


def _unusable(response: ModelResponse) -> bool:
    """A failed reply, or one cut off before any text or with a call that may be half written."""
    if response.stop_reason is StopReason.MAX_TOKENS:
        return bool(response.tool_calls) or not response.text.strip()
    return response.stop_reason is StopReason.ERROR


def _called_since_prompt(run: Run) -> bool:
    last_from_user = next(m for m in reversed(run.transcript.messages) if m.role == "user")
    return bool(last_from_user.tool_results or run.tally.tool_calls)


def with_results_cut(message: Message, longest: int = MAX_RESULT_CHARACTERS) -> Message:
    """A message as it is sent: very long results are cut, and marked so."""
    parts: list[Part] = []
    for place, part in enumerate(message.content):
        if part.type == "tool_result" and len(part.content) > longest:
            mark = f"\n[Cut: these are the first {longest} of {len(part.content)} characters.]"
            parts = parts or list(message.content)
            parts[place] = part.model_copy(update={"content": part.content[:longest] + mark})
    return message.model_copy(update={"content": tuple(parts)}) if parts else message
