"""Conversations and values beyond what one Temporal payload holds."""

import pytest
from agentloop_temporal import logs
from scenes import results

from agentloop import Agent, ApprovalRequired, Result, hookimpl, tool
from agentloop.errors import TranscriptError
from agentloop.testing import FakeClient, call
from agentloop.transcript import DocumentPart

pytestmark = [pytest.mark.temporal, pytest.mark.timeout(360)]


def dump(size: int) -> str:
    return "x" * size


class Sizes(list):
    @hookimpl
    def on_tool_end(self, result):
        self.append(len(result.content))


async def test_300_turns_of_10_kb_finish_and_store_bytes_in_proportion(fleet):
    client = FakeClient(*(call("dump", size=10_000) for _ in range(300)), "Read.")
    agent = Agent([dump], client=client, name="reader", max_iterations=301)
    async with fleet.serving(agent) as conversations:
        conversation = await conversations.start("reader", "Read it all.")
        result = await conversation.result()
    assert (result.summary.iterations, result.summary.tool_calls) == (301, {"dump": 300})
    assert list(client.requests[-1].messages) == result.transcript.messages[:-1]
    assert len(await fleet.histories(conversation)) > 1
    # A transcript in each step's input would make this 150 times its size.
    assert len(await fleet.stored(conversation)) < 4 * len(result.transcript.model_dump_json())


async def test_a_5_mb_result_is_kept_whole_stored_once_and_sent_cut(fleet):
    client, sizes = FakeClient(call("dump", size=5_000_000), "Read."), Sizes()
    async with fleet.serving(Agent([dump], client=client, name="a", hooks=[sizes])) as started:
        result = await (conversation := await started.start("a", "Read it.")).result()
    assert [len(each.content) for each in results(result.transcript)] == sizes == [5_000_000]
    assert "[Cut" in results(client.requests[1])[0].content
    assert len(await fleet.stored(conversation)) < 5_100_000


async def test_long_prompts_and_replies_pass_too(fleet):
    document = DocumentPart.from_bytes(bytes(3_000_000), "application/pdf")
    client = FakeClient("é" * 1_500_000, "Same.")
    async with fleet.serving(Agent(client=client, name="a")) as conversations:
        conversation = await conversations.start("a", [document])
        assert (await conversation.result()).text == "é" * 1_500_000
        await conversation.send([document])
        assert (await conversation.result()).text == "Same."
    assert [m.content for m in client.requests[1].messages[::2]] == [(document,)] * 2


async def test_long_questions_decisions_and_sub_agents_results_pass_too(fleet):
    long, seen = "x" * 2_500_000, []

    class Guard:
        @hookimpl
        def before_prompt(self, message):
            seen.append(len(message.text))

        @hookimpl
        def before_tool(self, call):
            seen.append(len(call.arguments.get("task", "")))

    inner = FakeClient(external := call("dump", size=1), "Read.")
    helper = Agent([tool(dump, external=True)], client=inner, name="helper").as_tool("Help.")
    client = FakeClient(call("helper", task=long), "Done.")
    async with fleet.serving(Agent([helper], client=client, name="a", hooks=[Guard()])) as started:
        conversation = await started.start("a", long)
        with pytest.raises(ApprovalRequired):
            await conversation.result()
        await conversation.resume({external.id: Result(long)})
        ((sub_agent,),) = (await conversation.result()).transcript.sub_agents.values()
    assert seen[:3] == [len(long)] * 3
    assert [each.content for each in results(sub_agent)] == [long]


async def test_a_conversation_fills_to_its_limit_and_refuses_the_rest_clearly(fleet):
    sizes = [14_000_000, 14_000_000, 5_000_000]
    client = FakeClient(*(call("dump", size=size) for size in sizes), "Enough.")
    async with fleet.serving(Agent([dump], client=client, name="a")) as conversations:
        conversation = await conversations.start("a", "Read.")
        *kept, dropped = results((await conversation.result()).transcript)
        assert [len(each.content) for each in kept] == sizes[:2]
        assert dropped.is_error
        assert "The tool ran, but its result of 5,000," in dropped.content
        with pytest.raises(TranscriptError, match="holds 30 MB"):
            await conversation.send("x" * 2_000_000)
        with pytest.raises(TranscriptError, match="holds 30 MB"):
            await conversations.start("a", "x" * 30_000_000)


async def test_a_run_that_outgrows_the_limit_ends_with_its_transcript(fleet, monkeypatch):
    monkeypatch.setattr(logs, "MAX_JOURNAL_BYTES", 1_100_000)
    client = FakeClient(["x" * 200_000, call("dump", size=1)])
    async with fleet.serving(Agent([dump], client=client, name="a")) as conversations:
        with pytest.raises(TranscriptError, match=r"holds 1\.1 MB") as caught:
            await (await conversations.start("a", "Go")).result()
    assert [each.content for each in results(caught.value.transcript)] == ["x"]
