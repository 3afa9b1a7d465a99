"""The shell tool of the coding agent in the manual's examples."""

import os
import runpy
from pathlib import Path

import pytest

from agentloop import Agent
from agentloop.errors import RunCancelled
from agentloop.events import ToolProgress
from agentloop.testing import FakeClient, call

EXAMPLE = Path(__file__).parents[1] / "docs/examples/coding_agent.py"


def agent_that_runs(command):
    shell = runpy.run_path(str(EXAMPLE))["shell"]
    return Agent([shell], client=FakeClient(call("shell", command=command), "Done."))


def test_output_that_is_not_text_reaches_the_model():
    transcript = agent_that_runs(r"printf 'a\377'").run_result("Go").transcript
    [result] = transcript.messages[2].tool_results
    assert (result.content[0], result.content[2:]) == ("a", "[exit 0]")


def test_a_cancelled_call_ends_a_silent_command_and_its_children(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("alive")
    with open(os.open("alive", os.O_RDONLY | os.O_NONBLOCK), "rb") as alive:
        with agent_that_runs("exec 3>alive; sleep 600 & echo started; wait").stream("Go") as stream:
            next(event for event in stream if isinstance(event, ToolProgress))
            stream.cancel()
            with pytest.raises(RunCancelled):
                list(stream)
        os.set_blocking(alive.fileno(), True)
        assert alive.read() == b""  # it ends once no process has the pipe open
