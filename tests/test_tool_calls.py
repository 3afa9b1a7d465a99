"""Tool calls as models really send them, over HTTP, and results as tools really return them."""

import json
import math
import subprocess
import sys
from datetime import datetime
from decimal import Decimal

import pytest
from agentloop_openai.testing import chat_reply
from scenes import add, chat_agent, results

from agentloop import Transcript, tool
from agentloop.testing import call


def raw(name, call_id="c1", **function):
    return {"id": call_id, "type": "function", "function": {"name": name, **function}}


def play(mode, server, tools, *calls, **reply):
    """The results of one round, and the calls as they were replayed."""
    server.add(chat_reply(*calls, **reply), chat_reply("Done."))
    with chat_agent(server, tools) as agent:
        transcript = mode.run(agent).transcript
    assert Transcript.model_validate_json(transcript.model_dump_json()) == transcript
    messages = json.loads(server.requests[-1].body.decode())["messages"]
    replayed = [each for message in messages for each in message.get("tool_calls", ())]
    assert [m["tool_call_id"] for m in messages[2:]] == [each["id"] for each in replayed]
    return results(transcript), [each["function"] for each in replayed]


def ping() -> str:
    return "pong"


@pytest.mark.parametrize("given", [{"arguments": ""}, {"arguments": "  "}, {"arguments": None}, {}])
def test_missing_arguments_are_an_empty_object(mode, server, given):
    [result], [replayed] = play(mode, server, [ping], raw("ping", **given))
    assert (result.content, replayed["arguments"]) == ("pong", "{}")


def test_arguments_sent_as_an_object_are_replayed_as_text(mode, server):
    [result], [replayed] = play(mode, server, [add], raw("add", arguments={"a": 1, "b": 2}))
    assert (result.content, replayed["arguments"]) == ("3", '{"a":1,"b":2}')


@pytest.mark.parametrize(
    "text", ['{"a": 1,', "[1]", '"a"', '{"a": NaN}', '{}{"a": 1}{"a": 2}', "[" * 5000]
)
def test_arguments_that_are_no_json_object_run_nothing(mode, server, text):
    [result], [replayed] = play(mode, server, [ping], raw("ping", arguments=text))
    assert (result.is_error, replayed["arguments"]) == (True, "{}")


def test_arguments_are_converted_or_refused_by_name(mode, server):
    calls = call("add", a="twenty", b=1), call("add", a="21", b="21"), call("add", a=1, b=2, c=3)
    (refused, converted, extra), _ = play(mode, server, [add], *calls)
    assert refused.is_error
    assert "a: Input should be a valid integer" in refused.content
    assert converted.content == "42"
    assert "c: Extra inputs" in extra.content


def test_nothing_runs_from_a_turn_that_was_cut_off(mode, server):
    ran = []

    def delete_files(pattern: str = "*") -> None:
        ran.append(pattern)

    whole, half = call("delete_files"), raw("delete_files", arguments='{"pattern": "*.t')
    assert play(mode, server, [delete_files], whole, half, finish="length") == ([], [])
    assert ran == []


def test_a_garbled_name_lists_the_real_ones_and_is_replayed_legally(mode, server):
    [result], [replayed] = play(mode, server, [ping, add], raw("ping<|channel|>x"))
    assert result.content.endswith("The tools are: ping, add.")
    assert replayed["name"] == "ping__channel__x"


@pytest.mark.parametrize("ids", [("", ""), (None, None), ("same", "same")])
def test_calls_without_ids_of_their_own_each_run_once(mode, server, ids):
    calls = [raw("add", i, arguments=f'{{"a":{n},"b":0}}') for n, i in enumerate(ids)]
    found, _ = play(mode, server, [add], *calls, finish="stop")
    assert [result.content for result in found] == ["0", "1"]
    assert len({result.call_id for result in found}) == 2


def test_any_return_value_gives_one_result_that_can_be_sent_and_saved(mode, server):
    expected = [
        (None, "null"),
        ([], "[]"),
        ("", ""),
        (datetime(2027, 1, 2, 3, 4), '"2027-01-02T03:04:00"'),
        (Decimal("1.10"), '"1.10"'),
        ({"x": math.nan}, '{"x":"NaN"}'),
        ("caf\udce9.txt", "caf\\udce9.txt"),
        ({"caf\udce9": [Decimal(1)]}, '{"caf\\udce9":["1"]}'),
        (b"\xff", '{"base64":"/w=="}'),
    ]

    def give(n: int):
        return expected[n][0]

    found, _ = play(mode, server, [give], *[call("give", n=n) for n in range(len(expected))])
    assert [result.content for result in found] == [text for _, text in expected]


def test_a_supplied_schema_is_sent_with_its_meaning_and_checked(mode, server):
    where = {"properties": {"city": {"type": "string"}}, "nullable": True}
    schema = {"type": "object", "properties": {"where": where, "n": {"type": "integer"}}}
    find = tool(lambda **arguments: arguments, name="find", parameters=schema, strict=True)
    (good, bad), _ = play(mode, server, [find], call("find", where=None), call("find", n="x"))
    assert (good.content, bad.is_error) == ('{"where":null}', True)
    assert "$.n" in bad.content
    sent = server.requests[0].json["tools"][0]["function"]
    del where["nullable"]  # it is no JSON Schema, and a schema with no type takes null anyway
    assert (sent["parameters"], sent.get("strict", False)) == (schema, False)


@pytest.mark.parametrize("run", ["agent.run('Go')", "asyncio.run(agent.arun('Go'))"])
def test_the_process_exits_while_a_timed_out_tool_still_blocks(run):
    program = f"""
import asyncio, threading
from agentloop import Agent, tool
from agentloop.testing import FakeClient, call
stuck = tool(lambda: threading.Event().wait(), name="stuck", timeout_seconds=0.2)
agent = Agent([stuck], client=FakeClient(call("stuck"), "Went on."))
print({run})
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout.strip(), done.stderr) == (0, b"Went on.", b"")
