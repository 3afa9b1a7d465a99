"""Renders Markdown for a terminal as it arrives, a block at a time. None of its text is lost."""

import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, ClassVar

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderResult
from rich.markdown import CodeBlock, Markdown, MarkdownElement, TableElement
from rich.segment import Segment, Segments
from rich.syntax import Syntax
from rich.table import Table

from agentloop_console.terminal import plain

# rich shows nothing of HTML, of an image's address or of a link's definition, so they stay text.
_PARSER = MarkdownIt("js-default", {"maxNesting": 20}).disable(["image", "reference"])
# The markup that has letters or digits: a fence's language, an item's number, and an entity.
_MARKUP = re.compile(r"(?:```|~~~)[\w+#-]*|^[ >]*\d{1,9}[.)] |&#?\w{1,32};", re.MULTILINE)
MAX_RENDERED_CHARACTERS = 100_000
MIN_GROWTH = 1.1


class _Code(CodeBlock):
    """Without a margin, a background or wrapping, so that it can be copied."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        code = str(self.text).rstrip()
        text = Syntax(code, self.lexer_name, theme="ansi_dark", tab_size=4).highlight(code)
        text.rstrip()
        text.no_wrap = None  # in a list or a quotation, a line that does not wrap is cut
        yield text


class _Table(TableElement):
    """A cell that is too long goes on in the next line, where rich would cut it."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in table.columns if isinstance(table, Table) else ():
                column.overflow = "fold"
            yield table


class _Markdown(Markdown):
    elements: ClassVar[dict[str, type[MarkdownElement]]] = {
        **Markdown.elements,
        "fence": _Code,
        "code_block": _Code,
        "table_open": _Table,
    }

    def __init__(self, text: str) -> None:
        super().__init__("", hyperlinks=False)  # a link shows where it leads
        self.parsed = _PARSER.parse(text)
        for token in self.parsed:
            if token.tag == "h1":  # which rich would centre
                token.tag = "h2"
            for child in token.children or ():
                if child.type == "softbreak":  # as in an address or a poem
                    child.type = "hardbreak"


def render(text: str) -> str:
    """Markdown as lines for this terminal. The only escape codes in them are our own styles.

    If rendering would lose words, as it does a table's surplus cells, the text is shown as it is.
    """
    text = plain(text).strip("\n")
    if len(text) > MAX_RENDERED_CHARACTERS:
        return text
    markdown = _Markdown(text)
    colours: Any = None if os.environ.get("NO_COLOR") else "standard"
    width = shutil.get_terminal_size().columns
    console = Console(force_terminal=True, color_system=colours, width=width)
    is_code = [token.type for token in markdown.parsed] == ["fence"]
    options = console.options.update(no_wrap=is_code, overflow="ignore" if is_code else "fold")
    lines = list(map(_tidied, Segment.split_lines(console.render(markdown, options))))
    segments = [segment for line in lines for segment in line]
    if _letters(_MARKUP.sub("", text)) - _letters("".join(each.text for each in segments)):
        return text
    with console.capture() as captured:
        console.print(Segments(segments), crop=False, end="")
    return captured.get().strip("\n")


def _letters(text: str) -> Counter[str]:
    return Counter(filter(str.isalnum, text))


def _tidied(line: list[Segment]) -> list[Segment]:
    """Without padding, and with nothing to obey: an entity such as `&#13;` has now been decoded."""
    while line and not line[-1].text.strip():
        line.pop()
    if line:
        line[-1] = Segment(line[-1].text.rstrip(" "), line[-1].style)
    return [*(Segment(plain(each.text), each.style) for each in line), Segment.line()]


class Blocks:
    """Cuts text that is still arriving into whole blocks, such as paragraphs, lists and tables.

    Attributes:
        length: Of the text that is not yet part of a finished block.
    """

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self.length = self._parsed_length = 0

    def add(self, text: str) -> Iterator[str]:
        """Take the next piece, and give the blocks that it shows to be finished."""
        self._pieces.append(text)
        self.length += len(text)
        # Parsing a long block again at each of its lines would take quadratic time.
        if "\n" not in text or self.length < self._parsed_length * MIN_GROWTH:
            return
        *lines, unfinished = "".join(self._pieces).replace("\r\n", "\n").split("\n")
        source = plain("\n".join(lines))
        tokens = _PARSER.parse(source) if len(source) <= MAX_RENDERED_CHARACTERS else []
        starts = [0, *[each.map[0] for each in tokens if each.level == 0 and each.map][1:]]
        if tokens and tokens[-1].type in ("paragraph_close", "heading_close") and not lines[-1]:
            starts.append(len(lines))  # unlike a list, these cannot go on after an empty line
        rest = "\n".join([*lines[starts[-1] :], unfinished])
        self._pieces, self.length, self._parsed_length = [rest], len(rest), len(rest)
        for start, end in pairwise(starts):
            yield "\n".join(lines[start:end])

    def finish(self) -> str:
        """Give all that is left, and start again."""
        rest = "".join(self._pieces)
        self._pieces, self.length, self._parsed_length = [], 0, 0
        return rest
