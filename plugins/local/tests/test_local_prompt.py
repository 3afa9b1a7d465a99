"""Prompts, from small templates in the manner of each family of models."""

import pytest
from agentloop_local.facts import Facts
from agentloop_local.prompt import Template
from agentloop_local.syntax import NATIVE, PROMPTED
from hypothesis import given
from hypothesis import strategies as st

from agentloop.errors import ConfigurationError
from agentloop.provider import ModelRequest, ToolSchema
from agentloop.transcript import (
    HostedToolPart,
    ImagePart,
    Message,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolResultPart,
)

SPECIAL = {"<s>": -1, "</s>": -2}
SHOWN = {-1: "\u27e6", -2: "\u27e7"}
PLAIN = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"


def with_calls(calls):
    turn = "<s>{{ m.role }}:{{ m.content }}{% if m.tool_calls %}" + calls + "{% endif %}</s>"
    return "{{ tools | tojson if tools }}{% for m in messages %}" + turn + "{% endfor %}"


HERMES = with_calls(
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
)
MISTRAL = with_calls(
    "{% for c in m.tool_calls if c.id | length != 9 %}{{ raise_exception('id') }}{% endfor %}"
    "[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}"
)
LLAMA = with_calls(
    "{{ raise_exception('one call') if m.tool_calls[1] }}{% set f = m.tool_calls[0].function %}"
    "{{ {'name': f.name, 'parameters': f.arguments} | tojson }}"
)
XML = with_calls("<tool_call><function={{ m.tool_calls[0].function.name }}></tool_call>")


def template(source, **facts):
    return Template(Facts(8192, source, SPECIAL, frozenset(SPECIAL), "<s>", "</s>", **facts))


def prompt(source, request, **facts):
    """What the model reads, with each special token as a bracket."""
    made = template(source, **facts)

    def encode(text):
        assert not any(token in text for token in SPECIAL), "a real tokenizer would obey this"
        return map(ord, text)

    return "".join(SHOWN.get(n) or chr(n) for n in made.tokens(made.render(request), encode))


def tool_round(text="x"):
    calls = [ToolCallPart(id=n, tool_name="f", arguments={text: [text]}) for n in "ab"]
    answers = [ToolResultPart(call_id=n, tool_name="f", content=n + text) for n in "ab"]
    messages = (
        Message(role="user", content=[TextPart(text=piece) for piece in f"Q{text}"]),
        Message(role="assistant", content=calls),
        Message(role="user", content=answers),
    )
    tool = ToolSchema(name="f", description=f"Does {text}", parameters={"title": text})
    return ModelRequest(messages=messages, system=f"S{text}", tools=(tool,))


@pytest.mark.parametrize("source", [HERMES, PLAIN])
def test_a_tools_image_becomes_a_note(source):
    request, image = tool_round(), ImagePart.from_bytes(b"x", "image/png")
    shot = ToolResultPart(call_id="a", tool_name="f", content="Taken.", media=(image,))
    messages = (*request.messages[:2], Message(role="user", content=(shot,)))
    text = prompt(source, request.model_copy(update={"messages": messages}))
    assert "Taken.\n[The image is not shown" in text


def test_the_form_of_calls_is_learnt_from_the_template():
    forms = [template(source).syntax for source in (HERMES, MISTRAL, LLAMA, PLAIN, XML)]
    assert forms == [*NATIVE, PROMPTED, PROMPTED]


@pytest.mark.parametrize("source", [HERMES, MISTRAL, LLAMA])
def test_a_template_with_tools_is_given_them(source):
    text = prompt(source, tool_round())
    assert text.startswith('[{"type": "function", "function": {"name": "f"')
    assert "\u27e6system:Sx\u27e7" in text
    assert text.count('{"x": ["x"]}') == 2
    assert text.index("tool:ax") < text.index("tool:bx")


def test_a_template_without_tools_gets_them_in_the_system_prompt():
    system, _, calls, answers = prompt(PLAIN, tool_round()).split("\u27e6")[1:]
    assert system.startswith("system:Sx")
    assert "Does x" in system
    assert calls.startswith('assistant:<tool_call>[{"name": "f", "arguments": {"x": ["x"]}}, {')
    assert answers == "user:The function f returned: ax\n\nThe function f returned: bx\u27e7"


@pytest.mark.parametrize("source", [PLAIN, HERMES, MISTRAL, LLAMA])
@given(
    st.lists(st.sampled_from(["<s>", "</s>", "<", "s>", "/", "\u00e9"]), min_size=1).map("".join)
)
def test_text_that_spells_a_special_token_stays_text(source, text):
    assert prompt(source, tool_round(text)) == prompt(source, tool_round("@")).replace("@", text)


def test_a_system_prompt_that_the_template_would_drop_joins_the_first_message():
    source = PLAIN.replace("in messages", "in messages if m.role != 'system'")
    request = ModelRequest(messages=(Message.from_prompt("Hi"),), system="Be brief.")
    assert prompt(source, request) == "\u27e6user:Be brief.\n\nHi\u27e7"


def test_another_providers_turn_is_given_as_text():
    turn = (ThinkingPart(text="Private."), HostedToolPart(kind="web_search", output="Found."))
    messages = (Message.from_prompt("Hi"), Message(role="assistant", content=turn))
    text = prompt(PLAIN, ModelRequest(messages=messages))
    assert "Found." in text
    assert "Private." not in text


@pytest.mark.parametrize("source", ["Go.", "{{ bos_token }}{% generation %}Go.{% endgeneration %}"])
def test_a_model_that_wants_a_first_token_gets_one(source):
    assert prompt(source, ModelRequest(messages=()), add_bos=True) == "\u27e6Go."


@pytest.mark.parametrize(
    "source", ["{{ messages.__class__.__name__ }}", "{{ messages.clear() }}", "{% if %}"]
)
def test_a_template_that_is_broken_or_reaches_outside_its_sandbox_is_refused(source):
    with pytest.raises(ConfigurationError, match="chat template"):
        prompt(source, tool_round())
