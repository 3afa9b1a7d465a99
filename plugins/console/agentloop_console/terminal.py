"""Everything that reaches the terminal passes through here, so that foreign text stays text."""

import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO

import click

# Unicode's direction controls reorder the text around them, and its separators start a new line.
_LAYOUT = r"\u061c\u200e\u200f\u2028-\u202e\u2066-\u206f"
_CONTROL = re.compile(rf"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff{_LAYOUT}]")


def _spelled(character: str) -> str:
    return character.encode("unicode_escape").decode()


def plain(text: str) -> str:
    """Spell out what a terminal would obey. Line ends and tabs stay."""
    return _CONTROL.sub(lambda found: _spelled(found[0]), text)


def one_line(text: str, width: int | None = None) -> str:
    """Text on one line, with nothing invisible in it, cut to `width` characters if given."""
    if width is not None:
        text = " ".join(text[: width * 10].split())
        text = text if len(text) <= width else f"{text[: width - 3]}..."
    return "".join(each if each.isprintable() else _spelled(each) for each in text)


def as_json(value: object) -> str:
    """Indented JSON that is exact, and safe to show."""
    text = json.dumps(value, indent=2, ensure_ascii=False)
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def say(text: str = "", *, file: TextIO | None = None, nl: bool = True, **style: Any) -> None:
    """Write to stdout or `file`. Styles apply only on a terminal, and not under `NO_COLOR`."""
    text = plain(text)
    if style and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
        text = click.style(text, **style)
    click.echo(text, file=file, nl=nl)


def note(text: str, **style: Any) -> None:
    """Write a line to stderr, dim unless styled."""
    say(text, file=sys.stderr, **(style or {"dim": True}))


def table(rows: Sequence[Sequence[str]]) -> None:
    """Write aligned columns. The first row is the heading."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    heading, *lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    say(heading, bold=True)
    for line in lines:
        say(line)


def is_interactive() -> bool:
    """Whether a person can see a question and answer it."""
    return bool(sys.stdin) and sys.stdin.isatty() and sys.stderr.isatty()


@contextmanager
def reserved_stdout() -> Iterator[TextIO]:
    """Keep stdout for our own output: what tools and their children print goes to stderr."""
    sys.stdout.flush()
    with open(os.dup(1), "w", encoding="utf-8") as reserved, redirect_stdout(sys.stderr):
        os.dup2(2, 1)
        try:
            yield reserved
        finally:
            os.dup2(reserved.fileno(), 1)
