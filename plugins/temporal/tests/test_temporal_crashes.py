"""Workers in processes of their own, killed with SIGKILL."""

import asyncio
from collections import Counter

import pytest
from scenes import results

from agentloop import ApprovalRequired
from agentloop.transcript import OUTCOME_UNKNOWN

pytestmark = [pytest.mark.temporal, pytest.mark.timeout(360)]


async def test_200_conversations_finish_on_two_workers_while_one_is_killed(fleet):
    conversations = await fleet.connect()
    victim, _ = await asyncio.gather(fleet.spawn(), fleet.spawn())
    (fleet.folder / "hold").touch()
    prompts = ["charge! look_up", "look_up! charge", "charge look_up", "look_up charge"] * 50
    started = await asyncio.gather(*(conversations.start("shop", prompt) for prompt in prompts))
    held = {each.id: p.split("!")[0] for each, p in zip(started, prompts, strict=True) if "!" in p}

    def caught(name):
        return {
            id_ for pid, id_ in fleet.lines(name) if pid == victim.pid and held.get(id_) == name
        }

    await fleet.until(lambda: min(len(caught("charge")), len(caught("look_up"))) >= 5)
    victim.kill()
    victim.wait()
    (fleet.folder / "hold").unlink()
    finished = await asyncio.gather(*(each.result() for each in started))

    charges = Counter(id_ for _, id_ in fleet.lines("charge"))
    look_ups = Counter(id_ for _, id_ in fleet.lines("look_up"))
    assert max(charges.values()) == 1
    assert all(look_ups[id_] > 1 for id_ in caught("look_up"))
    for result in finished:
        id_ = result.summary.conversation_id
        answers = {each.tool_name: each.content for each in results(result.transcript)}
        assert (result.text, answers["look_up"]) == ("Finished.", "done")
        if id_ in caught("charge"):
            assert answers["charge"] == OUTCOME_UNKNOWN
        elif answers["charge"] != OUTCOME_UNKNOWN:
            assert (answers["charge"], charges[id_]) == ("done", 1)
    for hook in ("starts", "ends"):
        assert max(Counter(text for _, text in fleet.lines(hook)).values()) == 1


async def test_approval_waits_across_a_restart_of_every_worker_and_past_the_deadline(fleet):
    conversations = await fleet.connect()
    workers = await asyncio.gather(fleet.spawn(), fleet.spawn())
    conversation = await conversations.start("hurried", "refund")
    with pytest.raises(ApprovalRequired) as caught:
        await conversation.result()
    for worker in workers:
        worker.kill()
    described = await fleet.client.get_workflow_handle(conversation.id).describe()
    assert not described.raw_description.pending_activities
    await asyncio.gather(asyncio.sleep(caught.value.summary.deadline_seconds), fleet.spawn())

    again = (await fleet.connect()).get(conversation.id)
    status = await again.status()
    assert (status.state, status.waiting) == ("awaiting_approval", {"refund-0": "refund"})
    assert fleet.lines("refund") == []
    await again.resume({caught.value.calls[0].id: True})
    assert [each.content for each in results((await again.result()).transcript)] == ["done"]
    assert len(fleet.lines("refund")) == 1
    ends = [text.split()[1] for _, text in fleet.lines("ends")]
    assert ends == ["awaiting_approval", "completed"]


async def test_a_model_call_on_a_lost_worker_is_in_the_attempt_log(fleet):
    conversations, victim = await fleet.connect(), await fleet.spawn()
    (fleet.folder / "hold").touch()
    conversation = await conversations.start("shop", "think")
    await fleet.until(lambda: len(fleet.lines("attempts")) == 2)
    await conversation.status()  # by now the workflow has taken in the retry
    victim.kill()
    victim.wait()
    (fleet.folder / "hold").unlink()
    await fleet.spawn()

    summary = (await conversation.result()).summary
    log = [(each.attempt, each.error_type) for each in summary.timeline[0].attempt_log]
    assert log == [(1, "RateLimited"), (2, "WorkerLost"), (3, None)]
    assert (summary.iterations, summary.provider_retries, len(fleet.lines("attempts"))) == (1, 2, 3)


async def test_sub_agents_go_on_where_they_were_when_their_worker_is_killed(fleet):
    conversations, victim = await fleet.connect(), await fleet.spawn()
    (fleet.folder / "hold").touch()
    prompts = ["helper:charge,look_up!,refund", "helper:charge!,look_up"]
    repeatable, risky = [await conversations.start("shop", prompt) for prompt in prompts]
    await fleet.until(lambda: len(fleet.lines("charge")) == 2 and fleet.lines("look_up"))
    assert (await repeatable.status()).spent.tokens == 45
    victim.kill()
    victim.wait()
    (fleet.folder / "hold").unlink()
    await fleet.spawn()

    with pytest.raises(ApprovalRequired) as caught:
        await repeatable.result()
    await repeatable.resume({caught.value.calls[0].id: True})
    expected = {repeatable: ["done"] * 3, risky: [OUTCOME_UNKNOWN, "done"]}
    for conversation, answers in expected.items():
        transcript = (await conversation.result()).transcript
        ((sub_agent,),) = transcript.sub_agents.values()
        assert [each.content for each in results(sub_agent)] == answers
        assert [each.content for each in results(transcript)] == ["Finished."]
        assert transcript.usage.total_tokens == 15 * (len(answers) + 3)
    assert [len(fleet.lines(name)) for name in ("charge", "look_up", "refund")] == [2, 3, 1]
