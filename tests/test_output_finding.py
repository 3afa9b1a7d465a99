"""A typed answer is found among what models put around it, and a wrong one is never picked."""

from typing import Literal

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel

from agentloop.errors import OutputInvalid
from agentloop.tools import output_spec


class Tea(BaseModel):
    name: str = ""
    blends: "list[str]" = []


SCHEMA = Tea.model_json_schema()
ANSWER, OTHER = '{"name": "sencha"}', '{"name": "assam"}'
ECHO = '{"type": "object", "properties": {"name": {}, "blends": {}}}'
either = pytest.mark.parametrize("output_type", [Tea, SCHEMA], ids=["type", "schema"])


def read(output_type, text):
    return output_spec(output_type).check(text)


@either
@pytest.mark.parametrize(
    "text",
    [
        f'<think>It wants {{"name": ...}}, as in {OTHER}. {{"</think>\n```json\n{ANSWER}\n```',
        f"{ANSWER}\n<reasoning>Not\n{OTHER}\n</reasoning>",
        f"[THINK]{OTHER}[/THINK]{ANSWER}",
        f"Perhaps\n{OTHER}\n</think>\n{ANSWER}",
        f'Fill {{name}} in [1], after "{{":\n{ANSWER}\nMind the }} and {{}}.\n[2]',
        f"The form is {OTHER}, so:\n```\n{ANSWER}\n```\nEnjoy.",
        f'The form is {{"name": <text>}}. Mine is {ANSWER}.',
        f'{ANSWER}\nI used {{"query": "green tea"}}',
        f"The schema:\n{ECHO}\nThe answer:\n{ANSWER}",
        f"{ANSWER}{ANSWER}",
        f"\ufeff<answer>{ANSWER}</answer><|im_end|>",
        '{"name": "sencha",\n}',
        r'"{\"name\": \"sencha\"}"',
        '{"name": "sencha", "blends": "[]"}',
        '{"name": "sencha", "blends": null}',
        r'{"name": "<cite index=\"1-2,3-4\">sencha</cite>"}',
        '{"name": "<cite index="1-2">sen</cite>cha"}',
        '{"name": "sencha \ue200cite\ue202turn0search1\ue201"}',
        '{"name": "sencha【4:0†source】"}',
    ],
)
def test_the_answer_is_found(output_type, text):
    assert dict(read(output_type, text))["name"] == "sencha"


@either
@pytest.mark.parametrize("frame", ["{}", "Here:\n```json\n{}\n```"])
@pytest.mark.parametrize("name", ["<think>a</think>", "<cite>Kokoro</cite>", "```{,}```", "a\nb"])
def test_values_that_look_like_wrapping_stay_as_they_are(output_type, frame, name):
    assert dict(read(output_type, frame.format(f'{{"name": "{name}"}}')))["name"] == name


@either
@pytest.mark.parametrize(
    "text",
    [
        "",
        f"<think>Perhaps {ANSWER}",
        f"<think>{ANSWER}</think>I cannot say.",
        f'{{"teas": [{ANSWER}, ',
        f"{{teas: {ANSWER}}}",
        f"Both: [{ANSWER}, {OTHER}]",
        f"{ANSWER}\n{OTHER}",
        f"Either {ANSWER} or {OTHER}.",
        f'{ANSWER}\nNo, rather:\n{{"name": 5}}',
        ECHO,
    ],
)
def test_no_draft_piece_or_rival_is_taken_for_the_answer(output_type, text):
    with pytest.raises(OutputInvalid):
        read(output_type, text)


NESTED = {"type": "array", "items": {"anyOf": [{"$ref": "#"}, {"$ref": "#/$defs/n"}]}}
NESTED["$defs"] = {"n": {"type": "integer"}}


@pytest.mark.parametrize(
    ("output_type", "text", "expected"),
    [
        (list[int], "As [3] says:\n```json\n[1, 2]\n```", [1, 2]),
        (list[Tea], f"Here: [{ANSWER}]", [Tea(name="sencha")]),
        (Tea | None, ANSWER, Tea(name="sencha")),
        (Literal["yes", "no"], '```json\n"no"\n```', "no"),
        (int, "<think>6 * 7</think> 42", 42),
        (dict[str, int], 'Counts: {"a": 1}.', {"a": 1}),
        ({"enum": ["yes", "no"]}, '{"value": "no"}', "no"),
        ({"properties": {"n": {"type": "integer"}}}, '{"n": "5"}', {"n": 5}),
        ({"anyOf": [SCHEMA, {"type": "null"}]}, '{"value": null}', None),
        (NESTED, "[1, [2]]", [1, [2]]),
    ],
)
def test_any_root_is_offered_as_an_object_and_read_with_or_without_it(output_type, text, expected):
    assert output_spec(output_type).schema.json_schema["type"] == "object"
    assert read(output_type, text) == expected


def test_references_keep_their_meaning_inside_the_added_object():
    offered = Draft202012Validator(output_spec(NESTED).schema.json_schema)
    assert offered.is_valid({"value": [1, [2]]})
    assert not offered.is_valid({"value": [{"value": []}]})


def test_a_footnote_is_no_list():
    with pytest.raises(OutputInvalid):
        read(list[int], "I found nothing, see [1]")


@pytest.mark.parametrize("piece", ['{"a":', "[", '{"', "<think>", '"\\', "[1] ", "{ ", ", "])
def test_a_long_run_of_nonsense_is_refused(piece):
    with pytest.raises(OutputInvalid):
        read(Tea, piece * 50_000)
