"""Workflows that the release of version 1 began, in its own processes, go on with today's code."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from agentloop_temporal import ConversationWorkflow, workflow
from scenes import results
from temporalio.worker import Replayer

from agentloop import Agent, ApprovalRequired, Transcript
from agentloop.testing import FakeClient
from agentloop.transcript import OUTCOME_UNKNOWN

pytestmark = [pytest.mark.temporal, pytest.mark.timeout(360)]


def outline(transcript):
    """Which calls were answered, and how. Today's error texts may be worded differently."""
    return [
        (message.role, message.tool_calls, [(r.call_id, r.is_error) for r in message.tool_results])
        for message in transcript.messages
    ]


async def replay(fleet, conversation):
    for history in await fleet.histories(conversation):
        await Replayer(workflows=[ConversationWorkflow]).replay_workflow(history)


@pytest.mark.parametrize(
    ("max_events", "names"),
    [(workflow.MAX_EVENTS, []), (17, ["stall and warning", "sub-agents spend", "more room"])],
    ids=["every scenario", "continued as new"],
)
async def test_each_scenario_of_the_release_replays_to_the_same_end(
    fleet, released, monkeypatch, max_events, names
):
    monkeypatch.setattr(workflow, "MAX_EVENTS", max_events)
    script = Path(__file__).with_name("released_scenes.py")
    command = [sys.executable, script, fleet.address, fleet.folder, str(max_events), *names]
    printed = await asyncio.to_thread(subprocess.check_output, command, env=released)
    played = list(map(json.loads, printed.splitlines()))
    assert len(played) == (len(names) or 33)
    for old in played:
        fleet.queue = old["queue"]
        async with fleet.serving(Agent(client=FakeClient(), name="agent")) as conversations:
            await replay(fleet, conversation := conversations.get(old["id"]))
            try:
                ended = await conversation.result()
            except Exception as error:
                ended = error
        summary = json.loads(ended.summary.model_dump_json())
        for fact in ("status", "iterations", "tool_calls", "provider_retries", "usage", "spent"):
            assert summary[fact] == old["summary"][fact], (old["name"], fact)
        assert outline(ended.transcript) == outline(
            Transcript.model_validate_json(old["transcript"])
        )


async def begun_on_the_release(fleet, released, *prompts):
    conversations = await fleet.connect()
    (fleet.folder / "hold").touch()
    old = await fleet.spawn(*prompts, env=released)
    return old, [conversations.get(id_) for _, id_ in fleet.lines("started")]


async def test_runs_and_approvals_of_a_killed_worker_of_the_release_are_finished(fleet, released):
    prompts = "helper:charge charge! look_up", "look_up! refund", "think", "helper:charge refund"
    old, started = await begun_on_the_release(fleet, released, *prompts)
    in_tool, in_repeatable_tool, in_model, waiting = started
    counts = {"charge": 3, "look_up": 1, "attempts": 2, "ends": 1}
    await fleet.until(lambda: all(len(fleet.lines(name)) == counts[name] for name in counts))
    await asyncio.sleep(1)  # for the workflows to take in the last of that
    old.kill()
    old.wait()
    (fleet.folder / "hold").unlink()
    await fleet.spawn()

    result = await in_tool.result()
    assert [r.content for r in results(result.transcript)] == ["Finished.", OUTCOME_UNKNOWN, "done"]
    assert (result.summary.usage.total_tokens, result.summary.spent.tokens) == (60, 90)
    log = (await in_model.result()).summary.timeline[0].attempt_log
    assert [each.error_type for each in log] == ["RateLimited", "WorkerLost", None]
    for conversation, tokens in (in_repeatable_tool, 45), (waiting, 75):
        with pytest.raises(ApprovalRequired):
            await conversation.result()
        await conversation.resume()
        with pytest.raises(ApprovalRequired) as caught:
            await conversation.result()
        await conversation.resume({caught.value.calls[0].id: True})
        result = await conversation.result()
        assert (result.text, result.transcript.usage.total_tokens) == ("Finished.", tokens)
    assert [len(fleet.lines(name)) for name in ("charge", "look_up", "refund")] == [3, 3, 2]
    for conversation in started:
        await replay(fleet, conversation)


async def test_a_run_leaves_a_worker_of_the_release_that_is_still_up(fleet, released):
    old, (conversation,) = await begun_on_the_release(fleet, released, "look_up! charge")
    await fleet.until(lambda: fleet.lines("look_up"))
    new = await fleet.spawn()
    (fleet.folder / f"steps-only-{old.pid}").touch()
    await fleet.until(lambda: fleet.lines("stopped"))
    (fleet.folder / "hold").unlink()

    result = await conversation.result()
    assert [each.content for each in results(result.transcript)] == ["done", "done"]
    assert [pid for pid, _ in fleet.lines("look_up") + fleet.lines("charge")] == [old.pid, new.pid]
    assert result.summary.provider_retries == 0
    await replay(fleet, conversation)


@pytest.mark.parametrize("method", ["open", "carry"])
async def test_a_new_worker_takes_a_step_that_counted_the_lines_of_the_release(
    fleet, released, method
):
    env = {**released, "STOP_IN": method, "MAX_EVENTS": "17"}
    old, (conversation,) = await begun_on_the_release(fleet, env, "helper:charge charge")
    await fleet.until(lambda: fleet.lines("hanging"))
    old.kill()
    old.wait()
    await fleet.spawn(env={**os.environ, "MAX_EVENTS": "17"})

    result = await conversation.result()
    assert [each.content for each in results(result.transcript)] == ["Finished.", "done"]
    assert (result.summary.iterations, result.summary.spent.tokens) == (3, 75)
    assert len(fleet.lines("charge")) == 2
