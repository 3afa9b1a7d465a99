"""The manual's code runs, and its reference is complete."""

import re
from inspect import signature
from pathlib import Path

import pytest
from manual import marks_of, run_page

from agentloop.hooks import HookSpecs

ROOT = Path(__file__).parents[1]


def pages():
    found = [ROOT / "README.md", *ROOT.glob("plugins/*/README.md"), *ROOT.glob("docs/**/*.md")]
    for path in sorted(found):
        if "```python" in (text := path.read_text(encoding="utf-8")):
            yield pytest.param(text, id=str(path.relative_to(ROOT)), marks=marks_of(text))


@pytest.mark.lengthy
@pytest.mark.timeout(900)
@pytest.mark.parametrize("page", list(pages()))
def test_the_code_on_a_page_runs(page, server, tmp_path):
    run_page(page, server, tmp_path)


def test_the_guide_lists_every_hook_with_its_arguments():
    page = (ROOT / "docs/guides/hooks.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+)` \|(.*?)\|", page, re.MULTILINE)
    listed = {name: ["self", *re.findall(r"\w+", arguments), "context"] for name, arguments in rows}
    hooks = {name: spec for name, spec in vars(HookSpecs).items() if not name.startswith("_")}
    assert listed == {name: list(signature(spec).parameters) for name, spec in hooks.items()}
