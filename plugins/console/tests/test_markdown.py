"""Markdown as it arrives: the blocks that it is cut into, and that no text is lost or obeyed."""

import random
import re

import pytest
from agentloop_console.markdown import Blocks, render

BLOCKS = [
    "# Title",
    "A line\nand another",
    "1. One\n\n   more\n2. Two",
    "```python\nfirst = 1\n\n# Not a title\n```",
    "| a | b |\n|---|---|\n| 1 | 2 |",
    "Last",
]


def shown(text):
    return re.sub(r"\x1b\[[\d;]*m", "", render(text))


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("seed", range(10))
def test_blocks_are_the_same_wherever_the_pieces_end(seed, newline):
    text, blocks, found = "\n\n".join(BLOCKS).replace("\n", newline), Blocks(), []
    cuts = sorted(random.Random(seed).sample(range(len(text)), 40))
    for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True):
        found += blocks.add(text[start:end])
    assert [each.strip() for each in found] == BLOCKS[: len(found)]
    assert len(found) >= 3
    assert blocks.finish().split() == " ".join(BLOCKS[len(found) :]).split()


@pytest.mark.parametrize(
    "text",
    [
        "<div>kept</div>",
        "<!-- kept -->",
        "Use List<kept> here",
        "![a picture](https://kept/a.png)",
        "[here](https://kept)",
        '[here](https://example.com "kept")',
        "[name]: https://kept",
        "| a |\n|---|\n| " + "x" * 200 + "kept |",
        "| a |\n|---|\n| 1 | kept |",
        "| " + "a | " * 50 + "\n|" + "---|" * 50 + "\n| " + "kept | " * 50,
        "```\n" + "x" * 200 + "kept\n```",
        "- ```\n  " + "x" * 200 + "kept\n  ```",
        "> " * 40 + "kept",
        "[" * 500 + "kept",
        "x " * 60_000 + "kept",
    ],
    ids=lambda text: text[:20],
)
def test_no_text_is_lost(text):
    assert "kept" in "".join(shown(text).split())


def test_nothing_is_obeyed_and_no_color_is_honoured(monkeypatch):
    text = "**a** \x1b[2J &#27;[2J &#x202e; `\x9b` [x](https://a/\x07) [bold]b"
    assert "\x1b[1ma" in render(text)
    assert not set(shown(text)) & set("\x1b\u202e\x9b\x07")
    assert "[bold]b" in shown(text)
    monkeypatch.setenv("NO_COLOR", "1")
    assert render(text) == shown(text)


def test_code_can_be_copied():
    code = "if a:\n\n    b = '" + "x" * 200 + "'"
    assert shown(f"```python\n{code}\n```") == code
