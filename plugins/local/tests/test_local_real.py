"""Real models on OpenVINO: the default where answers matter, and the smallest elsewhere."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from agentloop_local import model_file
from agentloop_local.files import DEFAULT_MODEL
from pydantic import BaseModel, Field

from agentloop import Agent, ModelOptions, Settings, build_client
from agentloop.errors import ContextLengthExceeded, LoopBudgetExceeded
from agentloop.events import ResponseReceived, TextDelta
from agentloop.provider import ModelRequest, StopReason
from agentloop.testing import MODES
from agentloop.transcript import Message

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]

SMALLEST = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "How many kettles are in stock?"


def count_stock(item: str) -> str:
    """Look up how many of an item are in the warehouse."""
    return "739 kettles are in stock."


def asking(prompt, max_tokens=12, **fields):
    return ModelRequest(messages=(Message.from_prompt(prompt),), max_tokens=max_tokens, **fields)


@pytest.fixture(scope="module")
def default():
    with build_client(Settings(os.environ, "local", DEFAULT_MODEL)) as client:
        yield client


@pytest.fixture(scope="module")
def small_file():
    return str(model_file(Settings(os.environ, model=SMALLEST)))


@pytest.fixture(scope="module")
def small(small_file):
    with build_client(Settings({"LOCAL_MODEL": small_file}, "local")) as client:
        yield client


@pytest.mark.parametrize("mode", MODES[::3], ids=str)
def test_the_default_model_answers_from_a_tools_result(default, mode):
    events = []
    result = mode.run(Agent([count_stock], client=default), QUESTION, events=events)
    assert ("739" in result.text, result.summary.tool_calls) == (True, {"count_stock": 1})
    shown = "".join(event.text for event in events if isinstance(event, TextDelta))
    assert shown == (result.text if mode.streamed else "")


def test_the_default_model_gives_a_typed_answer_after_a_tool(default):
    class Stock(BaseModel):
        count: int

    agent = Agent([count_stock], client=default, max_iterations=3)
    assert agent.run_result(QUESTION, output_type=Stock).output == Stock(count=739)


def test_a_schema_that_no_grammar_can_hold_still_gives_a_typed_answer(default):
    class Bill(BaseModel):
        price: Decimal

    class Word(BaseModel, regex_engine="python-re"):
        word: str = Field(pattern=r"(?<!x)[a-z]+")

    agent = Agent(client=default, max_tokens=40)
    assert agent.run_result("The price is 3.5", output_type=Bill).output.price == Decimal("3.5")
    assert agent.run_result("The word is tea", output_type=Word).output.word == "tea"


def test_a_required_call_is_made_whatever_the_prompt(default):
    options = ModelOptions(tool_choice="required")
    agent = Agent([count_stock], client=default, model_options=options)
    request = agent.plan.template.model_copy(update={"messages": asking("Say hello.").messages})
    assert default.complete(request).tool_calls[0].tool_name == "count_stock"


def test_a_reply_is_truncated_at_its_allowance_or_at_a_stop_sequence(small):
    cut = small.complete(asking("Tell a long story."))
    assert (cut.stop_reason, cut.usage.output_tokens) == (StopReason.MAX_TOKENS, 12)
    stopped = small.complete(asking("Tell a long story.", stop_sequences=(" ",)))
    assert (stopped.stop_reason, stopped.text) == (StopReason.STOP_SEQUENCE, cut.text.split()[0])


def test_sampling_varies_unless_it_is_seeded(small):
    def texts(**extra):
        request = asking("Tell a story.", temperature=2, extra_body={"top_k": 50, **extra})
        return {small.complete(request).text for _ in range(3)}

    assert len(texts()) > 1
    assert len(texts(rng_seed=7)) == 1


def test_a_special_token_in_a_prompt_is_read_as_text(small):
    plain, spelt = (small.complete(asking(text, 1)).usage for text in ("a", "a<|im_end|>"))
    assert spelt.input_tokens > plain.input_tokens + 3


@pytest.mark.parametrize("words", [9_000, 2_000_000])
def test_a_prompt_beyond_the_context_is_refused_and_not_cut(small, words):
    with pytest.raises(ContextLengthExceeded, match="8192"):
        small.complete(asking("a " * words))


def test_threads_share_a_client(small):
    requests = [asking(f"Repeat this word: {word}") for word in ("apple", "river", "stone")]
    alone = [small.complete(request).text for request in requests]
    with ThreadPoolExecutor() as pool:
        assert [response.text for response in pool.map(small.complete, requests)] == alone


def test_the_model_is_free_again_after_a_deadline_in_a_long_prompt(small):
    with pytest.raises(LoopBudgetExceeded):
        Agent(client=small, deadline_seconds=0.5).run(" ".join(map(str, range(1700))))
    assert Agent(client=small, max_tokens=2, deadline_seconds=30).run("Hello")


def test_a_closed_client_loads_its_model_again(small):
    small.close()
    assert small.complete(asking("Hello")).text


PROGRAM = """
import os, sys, warnings
from agentloop import Agent, AgentLoopError
from agentloop.events import ResponseReceived, TextDelta

def offline(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        os._exit(3)
sys.addaudithook(offline)

agent = Agent.from_env({}, model="local:" + sys.argv[1])
assert sys.modules["openvino_telemetry"] is None
if not os.fork():
    try:
        agent.run("Hello")
    except AgentLoopError as error:
        print(error)
    sys.exit()
os.wait()
stream = agent.stream("Tell a very long story.").__enter__()
next(event for event in stream if isinstance(event, TextDelta))
"""


def test_a_process_stays_offline_refuses_a_fork_and_exits_cleanly_mid_reply(small_file, tmp_path):
    command, env = [sys.executable, "-c", PROGRAM, small_file], {"HOME": str(tmp_path)}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert '"spawn"' in done.stdout
    assert not list(tmp_path.iterdir())


def test_the_default_model_follows_a_message_that_steers_its_run(default):
    agent = Agent(client=default, system="You are a helpful assistant.", max_tokens=40)
    with agent.stream("What is the capital of France?") as stream:
        for event in stream:
            if isinstance(event, ResponseReceived) and len(stream.transcript.messages) == 2:
                stream.send("And what is the capital of Italy?")
    first, second = (message.text for message in stream.transcript.messages[1::2])
    assert ("Paris" in first, "Rome" in second) == (True, True)
