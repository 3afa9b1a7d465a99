from itertools import pairwise

import pytest
from scenes import Summaries, reply, results

from agentloop import Agent, Compaction, Transcript
from agentloop.errors import ContextLengthExceeded
from agentloop.provider import Usage
from agentloop.testing import FakeClient, call
from agentloop.transcript import ToolResultPart


class SmallModel:
    """Reads a page on each of its first calls, and has room for 3,000 tokens of three bytes."""

    name, model = "small", "small"

    def __init__(self, pages, remark=""):
        self.pages, self.remark, self.accepted, self.overflows = pages, remark, [], 0

    def complete(self, request):
        Transcript(messages=list(request.messages)).check_invariants()
        assert request.messages[-1].role == "user"
        size = sum(len(m.model_dump_json(exclude_defaults=True)) for m in request.messages) // 3
        if size > 3000:
            self.overflows += 1
            raise ContextLengthExceeded("Too long.")
        self.accepted.append(request.messages)
        wanted = [call("read", n=len(self.accepted))] * (len(self.accepted) <= self.pages)
        return reply(self.remark or "Fine.", *wanted, usage=Usage(input_tokens=size))


def read(n: int) -> str:
    return f"page {n} " + "x" * 1200


def test_the_overflow_error_names_the_hook(mode):
    with pytest.raises(ContextLengthExceeded, match=r"Too long\. .*Compaction\(\)"):
        mode.run(Agent([read], client=SmallModel(20)))


@pytest.mark.parametrize("limit", [None, 2500])
@pytest.mark.parametrize("remark", ["", "Thinking aloud. " * 40], ids=["results", "exchanges"])
def test_a_long_run_finishes_with_its_transcript_whole(mode, limit, remark):
    model = SmallModel(30, remark)
    agent = Agent([read], client=model, hooks=[Compaction(limit)], max_iterations=100)
    result = mode.run(agent, "Read the book.")
    assert [r.content for r in results(result.transcript)] == [read(n) for n in range(1, 31)]
    assert (model.overflows == 0) == (limit is not None)
    for number, sent in enumerate(model.accepted[1:], 1):
        assert sent[0].text.startswith("Read the book.")
        assert sent[-1].tool_results[0].content == read(number)
    only_added = [later[: len(sent)] == sent for sent, later in pairwise(model.accepted)]
    assert sum(only_added) >= len(only_added) / 2


def test_a_summary_stands_in_for_old_exchanges_and_its_cost_counts(mode):
    scribe, summaries = FakeClient(*[f"Summary {n}." for n in range(20)]), Summaries()
    hook = Compaction(2500, summariser=Agent(client=scribe, hooks=[summaries]))
    model = SmallModel(12)
    summary = mode.run(Agent([read], client=model, hooks=[hook]), "Read the book.").summary
    assert "read returned page 1 " in scribe.requests[0].messages[0].text
    assert "Summary 0." in scribe.requests[1].messages[0].text
    assert model.accepted[-1][0].text.endswith(f"Summary {len(scribe.requests) - 1}.")
    assert summary.spent.tokens == summary.usage.total_tokens + 15 * len(scribe.requests)
    assert {each.parent_id for each in summaries} == {summary.conversation_id}


def test_a_long_chat_always_sends_its_latest_prompt(mode):
    model, transcript = SmallModel(0, "Chatter. " * 150), Transcript()
    agent = Agent(client=model, hooks=[Compaction()])
    for number in range(20):
        transcript.add_user_message(f"Question {number}?")
        mode.run(agent, transcript, conversation_id="chat")
        assert model.accepted[-1][-1].text.endswith(f"Question {number}?")
    assert 0 < model.overflows < 8
    assert mode.run(agent, "Another history.", conversation_id="chat").summary.iterations == 1
    assert model.accepted[-1][0].text == "Another history."


def test_a_result_that_cannot_fit_is_cut_and_a_prompt_that_cannot_is_an_error(mode):
    def read(n: int) -> str:
        return "x" * 50_000

    model = SmallModel(1)
    agent = Agent([read], client=model, hooks=[Compaction()])
    assert mode.run(agent).text == "Fine."
    assert model.accepted[-1][-1].tool_results[0].content.count("x") > 5000
    with pytest.raises(ContextLengthExceeded) as caught:
        mode.run(agent, "y" * 50_000)
    assert caught.value.summary.iterations == 1


def test_the_question_outlives_a_correction_and_so_does_a_document_sent_before_it(mode):
    client = FakeClient("Hi. " * 2000, "Not JSON. " * 200, '{"value": 7}')
    agent = Agent(client=client, hooks=[Compaction(1000)])
    transcript = mode.run(agent).transcript
    transcript.add_user_message("The document.")
    transcript.add_user_message("The question.")
    assert mode.run(agent, transcript, output_type=int).output == 7
    for request in client.requests[1:]:
        assert request.messages[0].text.endswith("The document.The question.")


def test_a_history_too_long_for_the_summariser_is_summarised_in_pieces(mode):
    transcript = mode.run(
        Agent([read], client=FakeClient(*[call("read", n=n) for n in range(30)], "A"))
    ).transcript
    transcript.add_user_message("And so?")
    scribe, model = SmallModel(0), SmallModel(0)
    agent = Agent(client=model, hooks=[Compaction(2500, Agent(client=scribe))])
    assert mode.run(agent, transcript).text == "Fine."
    told = "".join(messages[0].text for messages in scribe.accepted)
    kept = "".join(r.content for message in model.accepted[0] for r in message.tool_results)
    assert (len(scribe.accepted) > 1, (told + kept).count("x")) == (True, 30 * 1200)


@pytest.mark.parametrize("limit", [None, 500])
@pytest.mark.parametrize("huge", ["result", "arguments"])
def test_unread_results_outlast_a_message_that_follows_them_if_they_can(limit, huge):
    asked = call("read", n="1" * (20_000 if huge == "arguments" else 1))
    transcript = Transcript()
    transcript.add_user_message("Read the book.")
    transcript.apply(reply(asked).to_message())
    transcript.apply(ToolResultPart(call_id=asked.id, tool_name="read", content="x" * 20_000))
    transcript.add_user_message("Hurry.")
    model = SmallModel(0)
    Agent([read], client=model, hooks=[Compaction(limit)]).converse(transcript)
    (sent,) = model.accepted
    assert sent[-1].text.endswith("Hurry.")
    assert any(message.tool_results for message in sent) == (huge == "result")


def test_a_cut_gives_the_same_messages_until_the_next_so_that_each_is_encoded_once():
    def read() -> str:
        return "x" * 200

    client = FakeClient(*(call("read") for _ in range(60)), "Done.")
    agent = Agent([read], client=client, hooks=[Compaction(1000)], max_iterations=61)
    agent.run("Read on.")
    grown = [(a.messages, b.messages) for a, b in pairwise(client.requests)]
    grown = [(before, after) for before, after in grown if after[: len(before)] == before]
    assert any(before[0].generated for before, _ in grown)
    assert all(old is new for pair in grown for old, new in zip(*pair, strict=False))
