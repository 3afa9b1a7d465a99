"""A user's file, which mypy and pyright must accept with these types inferred."""

import os
from typing import assert_type

from pydantic import BaseModel

from agentloop import Agent, Compaction, Deny, SpendLimit, Transcript, hookimpl, tool
from agentloop.events import TextDelta
from agentloop.provider import ModelResponse
from agentloop.summary import ConversationSummary
from agentloop.testing import FakeClient
from agentloop.transcript import ImagePart, Message, TextPart, ToolCallPart


class Outcome(BaseModel):
    cents: int


@tool(needs_approval=True)
def refund(order_id: str, cents: int) -> Outcome:
    return Outcome(cents=cents)


async def lookup(order_id: str) -> str:
    return order_id


class Audit:
    @hookimpl
    def before_tool(self, call: ToolCallPart) -> Deny | None:
        return Deny("No.") if call.tool_name == "refund" else None


def blocking() -> None:
    assert_type(refund("7", cents=1), Outcome)
    with Agent.from_env(os.environ, [refund, lookup], hooks=[Audit(), Compaction()]) as agent:
        assert_type(agent.run(["Look.", ImagePart.from_path("a.png")], deps=1), str)
        assert_type(agent.run_result("Go").output, None)
        assert_type(agent.run_result("Go", output_type=Outcome).output, Outcome)
        assert_type(agent.converse_result(Transcript(), output_type=list[int]).output, list[int])
        assert_type(agent.converse(Transcript(), decisions={"a": True, "b": Deny()}), Transcript)
        with agent.stream("Go", output_type=Outcome) as stream:
            for event in stream:
                if isinstance(event, TextDelta):
                    assert_type(event.text, str)
        assert_type(stream.result.output, Outcome)
        assert_type(stream.result.summary, ConversationSummary)
        with agent.client.stream(agent.plan.template) as deltas:
            assert_type(deltas.result, ModelResponse)


async def awaiting() -> None:
    async with Agent([lookup], client=FakeClient(), spend_limit=SpendLimit(usd=1)) as agent:
        assert_type((await agent.arun_result("Go", output_type=Outcome)).output, Outcome)
        transcript = Transcript(messages=[Message(role="user", content=(TextPart(text="Go"),))])
        async with agent.astream(transcript, output_type=Outcome) as stream:
            async for event in stream:
                if isinstance(event, TextDelta):
                    assert_type(event.text, str)
        assert_type(stream.result.output, Outcome)
