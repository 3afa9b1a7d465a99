import gc
import sys
import weakref
from dataclasses import dataclass
from typing import Literal

import pytest
from pydantic import BaseModel, create_model
from scenes import add, reply

from agentloop import Agent
from agentloop.errors import ConfigurationError, OutputInvalid
from agentloop.provider import StopReason
from agentloop.testing import FakeClient, call
from agentloop.transcript import HostedToolPart


class Outcome(BaseModel):
    cents: int


@dataclass
class Tree:
    branches: "list[Tree]"


SCHEMA = {"type": "object", "properties": {"cents": {"type": "integer"}}, "required": ["cents"]}


@pytest.mark.parametrize(
    ("output_type", "text", "expected"),
    [
        (Outcome, '{"cents": 5}', Outcome(cents=5)),
        (Outcome, 'Here:\n```json\n{"cents": 5}\n```\nDone.', Outcome(cents=5)),
        (Outcome, '```JSON\n{"cents": 5}```', Outcome(cents=5)),
        (
            Outcome,
            ["I'll look {it} up.", HostedToolPart(kind="web_search"), '{"cents": 5}'],
            Outcome(cents=5),
        ),
        (list[int], '{"value": [1, 2]}', [1, 2]),
        (Literal["yes", "no"], '{"value": "no"}', "no"),
        (Tree, '{"value": {"branches": [{"branches": []}]}}', Tree([Tree([])])),
        (SCHEMA, '{"cents": 5}', {"cents": 5}),
    ],
)
def test_the_answer_comes_back_as_the_type_asked_for(mode, output_type, text, expected):
    client = FakeClient(call("add", a=2, b=3), text)
    assert mode.run(Agent([add], client=client), output_type=output_type).output == expected
    assert client.requests[0].output_schema.json_schema["type"] == "object"


def test_a_client_with_no_schema_mode_is_asked_in_the_system_prompt(mode):
    client = FakeClient('{"cents": 5}')
    client.native_output = False
    assert mode.run(Agent(client=client, system="Be kind."), output_type=Outcome).output.cents == 5
    assert client.requests[0].output_schema is None
    assert client.requests[0].system.startswith("Be kind.")
    assert '"cents"' in client.requests[0].system


@pytest.mark.parametrize("output_type", [Outcome, SCHEMA])
def test_a_wrong_answer_is_sent_back_twice_and_can_then_be_resumed(mode, output_type):
    client = FakeClient('{"cents": "five"}', '[{"cents": 5}]', "{}", '{"cents": 5}')
    with pytest.raises(OutputInvalid, match="cents") as caught:
        mode.run(Agent(client=client), output_type=output_type)
    assert "cents" in client.requests[1].messages[-1].text
    assert (caught.value.summary.status, caught.value.summary.iterations) == ("error", 3)
    resumed = mode.run(Agent(client=client), caught.value.transcript, output_type=output_type)
    assert dict(resumed.output) == {"cents": 5}


def test_a_refusal_returns_but_has_no_output(mode):
    agent = Agent(client=FakeClient(reply("No.", stop=StopReason.REFUSAL), "Plain."))
    result = mode.run(agent, output_type=Outcome)
    assert result.text == "No."
    with pytest.raises(OutputInvalid, match="refused"):
        _ = result.output
    assert mode.run(agent).output is None


def test_a_type_with_no_schema_is_refused():
    with pytest.raises(ConfigurationError, match="cannot be an output_type"):
        Agent(client=FakeClient()).run("Go", output_type=Agent)


@pytest.mark.parametrize("runs", [200, pytest.param(2000, marks=pytest.mark.soak)])
def test_output_types_made_on_the_fly_are_not_kept(runs):
    agent, types = Agent(client=FakeClient(*['{"cents": 5}'] * runs)), weakref.WeakSet()
    for number in range(runs):
        types.add(made := create_model(f"Outcome{number}", cents=(int, ...)))
        assert agent.run_result("Go", output_type=made).output.cents == 5
    gc.collect()
    assert len(types) <= 64


def test_2000_runs_with_one_output_type_leave_nothing_behind():
    agent, blocks = Agent(client=(client := FakeClient())), []
    for _ in range(4):
        client.replies.extend(['{"cents": 5}'] * 500)
        assert all(agent.run_result("Go", output_type=Outcome).output for _ in range(500))
        client.requests.clear()
        gc.collect()
        blocks.append(sys.getallocatedblocks())
    assert blocks[-1] - blocks[1] < 500
