"""Looks at the transcript and takes the next step: run calls, ask the model, or conclude."""

from itertools import dropwhile, pairwise
from typing import Any, NamedTuple

from agentloop.errors import OutputInvalid
from agentloop.hooks import CheckOutput
from agentloop.loop._batch import Batch, as_returned
from agentloop.loop._plan import Plan
from agentloop.loop._prompts import read_inbox
from agentloop.loop._request import RequestBuilder
from agentloop.loop._run import Run
from agentloop.loop._turn import Turn
from agentloop.provider import StopReason
from agentloop.summary import ConversationStatus as Status
from agentloop.tools import CORRECTION, OutputSpec
from agentloop.transcript import Message, Retraction, TextPart

NOT_ACCEPTED = "That answer was not accepted:"
INTERRUPTED = "Your last reply was interrupted. Give it again, in full."

_ENDINGS = {StopReason.REFUSAL: Status.REFUSED, StopReason.MAX_TOKENS: Status.TRUNCATED}


class Ending(NamedTuple):
    """How a run returns. It has a `text` of its own if a tool ended it."""

    status: Status
    output: Any = None
    text: str | None = None


class Stepper:
    """The steps of one run."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._requests = RequestBuilder(run.transcript, run.output.schema if run.output else None)
        self._turn: Turn | None = None

    async def until_done(self) -> Ending:
        """Take steps until there is an ending, and no message is unread."""
        run = self._run
        if (earlier := await self._earlier_ending()) and await run.runtime.close_inbox():
            return earlier
        try:
            while True:
                ending = await self._step()
                if ending and await run.runtime.close_inbox():
                    return ending
                for warning in run.tally.warnings(run.context, run.runtime.now()):
                    run.emit(warning)
                await run.announce()
        except BaseException:
            if self._turn and self._turn.early:
                self._turn.early.keep_only([])
            raise

    async def _earlier_ending(self) -> Ending | None:
        """The answer that a retried prompt got, if the conversation has gone on since."""
        run = self._run
        since = dropwhile(lambda each: each.id != run.retried, run.transcript.messages)
        for last, following in pairwise(since if run.retried else ()):
            if not following.written_by_user or last.interrupted:
                continue
            if last.role == "assistant":
                return Ending(_status_of(last), run.output and run.output.parse(last), last.text)
            if ending := await self._ended_by_tool(last):
                return ending
        return None

    async def _step(self) -> Ending | None:
        run, transcript = self._run, self._run.transcript
        if calls := transcript.pending_tool_calls():
            early = self._turn.early.calls if self._turn and self._turn.early else {}
            await Batch(run, await self._plan_of_last_reply(), early).perform(calls)
            return None
        # Nothing may come between a paused turn and its continuation.
        if not (transcript.messages and transcript.messages[-1].stop_reason is StopReason.PAUSED):
            read_inbox(run)
        last = transcript.messages[-1]
        if last.role == "assistant" and last.stop_reason is not StopReason.PAUSED:
            return await self._conclude(last)
        if ending := await self._ended_by_tool(last):
            return ending
        self._turn = Turn(run, await run.plan(transcript.agent))
        await self._turn.take(self._requests)
        return None

    async def _plan_of_last_reply(self) -> Plan:
        offer = self._run.transcript.offer
        return await self._run.plan(offer.agent if offer else None)

    async def _ended_by_tool(self, last: Message) -> Ending | None:
        if results := [result for result in last.tool_results if not result.is_error]:
            tools = (await self._plan_of_last_reply()).tools
            for result in map(as_returned, results):
                if result.tool_name in tools and tools[result.tool_name].ends_run:
                    value = self._run.runtime.value_of(result)
                    return Ending(Status.COMPLETED, value, result.content)
        return None

    async def _conclude(self, answer: Message) -> Ending | None:
        """The ending for a final answer, or None if the model is to be asked again."""
        run = self._run
        status = _status_of(answer)
        if answer.interrupted:
            run.record(_our_words(INTERRUPTED))
        elif status is Status.TRUNCATED and await self._has_more_room():
            run.record(Retraction())
        elif run.output is None:
            return Ending(status)
        elif status is not Status.COMPLETED:
            problem = OutputInvalid(f"The run has no output, because it ended as {status}.")
            return Ending(status, problem)
        else:
            return await self._check_typed(answer, run.output)
        return None

    async def _check_typed(self, answer: Message, spec: OutputSpec) -> Ending | None:
        run = self._run
        allowed = (await self._plan_of_last_reply()).options.output_corrections
        try:
            output = spec.parse(answer)
        except OutputInvalid as problem:
            self._send_back(CORRECTION, str(problem), allowed)
            return None
        if denial := await run.runtime.decide(CheckOutput(output)):
            run.check_time()
            self._send_back(NOT_ACCEPTED, denial.explanation, allowed)
            return None
        return Ending(Status.COMPLETED, output)

    async def _has_more_room(self) -> bool:
        """Whether an earlier run's truncated answer had a smaller allowance than ours."""
        if self._turn:
            return False
        offer, plan = self._run.transcript.offer, await self._plan_of_last_reply()
        return (plan.template.max_tokens or 0) > ((offer and offer.max_tokens) or 0)

    def _send_back(self, opening: str, problem: str, corrections_allowed: int) -> None:
        run = self._run
        if self._turn:
            self._turn.take_back()
        # Recorded even when we give up, so that a resume asks the model again.
        run.record(_our_words(f"{opening} {problem}\nSend the corrected JSON only."))
        run.tally.corrections += 1
        if run.tally.corrections > corrections_allowed:
            raise OutputInvalid(f"The model's answer still does not fit: {problem}") from None


def _status_of(answer: Message) -> Status:
    return _ENDINGS.get(answer.stop_reason or StopReason.END_TURN, Status.COMPLETED)


def _our_words(text: str) -> Message:
    return Message(role="user", content=(TextPart(text=text),), generated=True)
