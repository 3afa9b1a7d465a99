"""How often our search puts the right tool among its five, for BFCL's questions as they stand.

Run it with `-s` to see the figures.
"""

import json
import zipfile
from random import Random

import pytest

from agentloop.provider import ToolSchema
from agentloop.tools import best_matches

pytestmark = [pytest.mark.schemas, pytest.mark.timeout(900)]

CATALOGUE_SIZE = 200


def rows(wheel, path):
    with zipfile.ZipFile(wheel) as archive:
        return [json.loads(line) for line in archive.read(f"bfcl_eval/data/{path}").splitlines()]


def cases(wheel, name):
    """Each question, with its own functions and the name of the one that answers it."""
    answers = {row["id"]: row for row in rows(wheel, f"possible_answer/BFCL_v4_{name}.json")}
    for row in rows(wheel, f"BFCL_v4_{name}.json"):
        if row["id"] in answers:
            said = [each["content"] for each in row["question"][0] if each["role"] == "user"]
            (right,) = answers[row["id"]]["ground_truth"][0]
            functions = {each["name"]: ToolSchema(**each) for each in row["function"]}
            yield " ".join(said), functions, right


@pytest.mark.parametrize(
    ("names", "floor"),
    [(("simple_python", "multiple"), 0.95), (("live_simple", "live_multiple"), 0.9)],
    ids=["written", "live"],
)
def test_the_right_tool_is_among_the_five(bfcl_wheel, names, floor):
    questions = [case for name in names for case in cases(bfcl_wheel, name)]
    pool = {name: each for _, functions, _ in questions for name, each in functions.items()}
    random, hits = Random(0), 0
    for query, functions, right in questions:
        others = [each for name, each in pool.items() if name not in functions]
        tools = [*functions.values(), *random.sample(others, CATALOGUE_SIZE - len(functions))]
        random.shuffle(tools)
        hits += right in best_matches(query, tools)
    print(f"\n{' and '.join(names)}: {hits / len(questions):.1%} of {len(questions)} questions")
    assert hits / len(questions) >= floor
