"""The client, on an engine that plays a script in place of a model."""

import json
import threading
import time

import pytest
from agentloop_local.client import LocalClient
from agentloop_local.engine import Progress
from agentloop_local.facts import Facts
from pydantic import BaseModel
from scenes import add, results

from agentloop import Agent, ModelOptions, Settings, build_client
from agentloop.errors import (
    ConfigurationError,
    ContextLengthExceeded,
    LoopBudgetExceeded,
    OptionIgnored,
    ProviderTimeout,
)
from agentloop.events import TextDelta
from agentloop.provider import ModelRequest, StopReason, Usage
from agentloop.testing.conformance import ClientConformance
from agentloop.transcript import ImagePart, Message

TEMPLATE = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}<s>assistant:"
ADD = '<tool_call>[{"name": "add", "arguments": {"a": 1, "b": 2}}]</tool_call>'
ENDLESS = object()


class ScriptedEngine:
    """Each character is a token."""

    def __init__(self, *replies):
        self.replies, self.tasks, self.stopped = list(replies), [], threading.Event()

    def encode(self, text):
        return map(ord, text)

    def generate(self, task):
        self.tasks.append(task)
        reply = self.replies.pop(0)
        try:
            if reply is ENDLESS:
                yield Progress("Well", 1)
                while True:
                    time.sleep(0.005)
                    yield None
            for count, character in enumerate(reply[: task.max_tokens], 1):
                yield Progress(character, count)
            yield Progress("", min(len(reply) + 1, task.max_tokens), len(reply) < task.max_tokens)
        finally:
            self.stopped.set()

    def close(self):
        pass


def client_on(engine, context=8192, template=TEMPLATE, timeout=600):
    facts = Facts(context, template, {"<s>": 1, "</s>": 2}, frozenset({"<s>"}), "<s>", "</s>")
    return LocalClient("tiny", facts, engine, timeout)


def asking(prompt="Hi", **fields):
    return ModelRequest(messages=(Message.from_prompt(prompt),), **fields)


class TestContract(ClientConformance):
    samples = ((StopReason.MAX_TOKENS, "long " * 500),)

    @staticmethod
    def reply(*pieces):
        text = "".join(piece for piece in pieces if isinstance(piece, str))
        calls = [p for p in pieces if not isinstance(p, str)]
        listed = json.dumps([{"name": c.tool_name, "arguments": c.arguments} for c in calls])
        return f"{text}<tool_call>{listed}</tool_call>" if calls else text

    def scripted(self, *replies):
        engine = ScriptedEngine(*replies)
        engine.encode = lambda text: [7]
        return client_on(engine)

    # Three turns open and two close, around three texts. "Here." takes five tokens and an end.
    usage = Usage(input_tokens=8, output_tokens=6)


def test_markup_is_never_shown_as_text(mode):
    events, client = [], client_on(ScriptedEngine(f"Adding.{ADD}", "It is 3."))
    result = mode.run(Agent([add], client=client), events=events)
    assert [each.content for each in results(result.transcript)] == ["3"]
    shown = "".join(event.text for event in events if isinstance(event, TextDelta))
    assert shown == ("Adding.It is 3." if mode.streamed else "")


def test_a_call_that_was_cut_off_does_not_run_and_is_asked_for_again(mode):
    engine = ScriptedEngine(ADD, ADD, "3")
    result = mode.run(Agent([add], client=client_on(engine), max_tokens=len(ADD) - 5))
    assert len(results(result.transcript)) == 1
    assert engine.tasks[1].max_tokens == 2 * engine.tasks[0].max_tokens


def test_a_stop_sequence_ends_the_text_and_the_generation(mode):
    engine = ScriptedEngine("one, two. END three")
    response = mode.complete(client_on(engine), asking(stop_sequences=("END",)))
    assert (response.text, response.stop_reason) == ("one, two. ", StopReason.STOP_SEQUENCE)
    assert engine.stopped.wait(10)


def test_an_empty_turn_is_an_empty_answer():
    response = client_on(ScriptedEngine("")).complete(asking())
    assert (response.text, response.stop_reason) == ("", StopReason.END_TURN)


def test_a_prompt_beyond_the_context_never_reaches_the_model(mode):
    engine = ScriptedEngine()
    with pytest.raises(ContextLengthExceeded, match="100 tokens"):
        mode.complete(client_on(engine, context=100), asking("x" * 100))
    assert not engine.tasks


def test_text_that_fills_the_context_is_truncated_and_a_call_that_does_is_an_overflow():
    response = client_on(ScriptedEngine("x" * 200), context=100).complete(asking())
    assert (response.stop_reason, response.usage.total_tokens) == (StopReason.MAX_TOKENS, 100)
    client = client_on(ScriptedEngine("<tool_call>" + "[" * 2000), context=1000)
    with pytest.raises(ContextLengthExceeded, match="reply does not fit"):
        Agent([add], client=client).run("Hi")


def test_the_deadline_stops_the_generation(mode):
    engine = ScriptedEngine(ENDLESS)
    with pytest.raises(LoopBudgetExceeded) as caught:
        mode.run(Agent(client=client_on(engine), deadline_seconds=0.5))
    assert caught.value.status == "deadline_exceeded"
    assert engine.stopped.wait(10)


def test_leaving_a_stream_stops_the_generation():
    engine = ScriptedEngine(ENDLESS)
    with client_on(engine).stream(asking()) as stream:
        assert next(iter(stream)) == TextDelta("Well")
    assert engine.stopped.wait(10)


def test_a_silent_model_times_out():
    with pytest.raises(ProviderTimeout):
        client_on(ScriptedEngine(ENDLESS), timeout=0.1).complete(asking())


def agent_with(engine, **options):
    return Agent([add], client=client_on(engine), model_options=ModelOptions(**options))


def test_a_required_call_is_the_only_form_until_it_is_made():
    engine = ScriptedEngine(ADD, "3")
    agent_with(engine, tool_choice="required").run("Hi")
    assert [[form.before for form in task.forms] for task in engine.tasks] == [["<tool_call>"], []]


def test_no_tool_is_offered_or_run_when_the_choice_is_none():
    engine = ScriptedEngine(f"Well.{ADD}")
    assert agent_with(engine, tool_choice="none").run("Hi") == "Well."
    assert "Add two" not in "".join(map(chr, engine.tasks[0].prompt))


def test_only_one_call_is_made_when_parallel_calls_are_off():
    agent = agent_with(ScriptedEngine(ADD + ADD, "3"), parallel_tool_calls=False)
    assert len(results(agent.run_result("Hi").transcript)) == 1


def test_a_typed_run_may_call_a_tool_or_answer_in_its_schema(mode):
    class Total(BaseModel):
        total: int

    engine = ScriptedEngine(ADD, '{"total": 3}')
    assert mode.run(agent_with(engine), output_type=Total).output == Total(total=3)
    answer, call = engine.tasks[0].forms
    assert (answer.schema["required"], call.before) == (["total"], "<tool_call>")


def test_sampling_needs_a_temperature_and_takes_a_seed():
    engine = ScriptedEngine("a", "b")
    agent_with(engine, temperature=0).run("Hi")
    agent_with(engine, temperature=0.7, extra_body={"rng_seed": 4}).run("Hi")
    sampled = {"do_sample": True, "temperature": 0.7, "rng_seed": 4}
    assert [task.options for task in engine.tasks] == [{}, sampled]


def test_an_option_that_only_tunes_is_left_out_with_one_warning():
    with pytest.warns(OptionIgnored, match="reasoning_effort") as warned:
        assert agent_with(ScriptedEngine(ADD, "3"), reasoning_effort="high").run("Hi") == "3"
    assert len(warned) == 1


@pytest.mark.parametrize(("effort", "thinking"), [("none", []), ("high", ["Hm."])])
def test_effort_switches_thinking_where_the_template_can(effort, thinking):
    template = TEMPLATE + "{% if enable_thinking %}<think>\n{% endif %}"
    client = client_on(ScriptedEngine("Hm.</think>Yes."), template=template)
    content = client.complete(asking(reasoning_effort=effort)).content
    assert [part.text for part in content if part.type == "thinking"] == thinking


@pytest.mark.parametrize("extra", [{"num_beams": 4}, {"top_k": "many"}])
def test_an_unknown_vendor_field_is_refused_when_the_agent_is_made(extra):
    with pytest.raises(ConfigurationError, match=f"this {next(iter(extra))}"):
        agent_with(ScriptedEngine(), extra_body=extra)


def test_a_users_image_is_refused():
    with pytest.raises(ConfigurationError, match="only text"):
        client_on(ScriptedEngine()).complete(asking([ImagePart.from_bytes(b"x", "image/png")]))


def test_it_is_never_chosen_unless_named():
    with pytest.raises(ConfigurationError, match="No provider is chosen"):
        build_client(Settings({"LOCAL_MODEL": "model.gguf", "LOCAL_API_KEY": "key"}))
