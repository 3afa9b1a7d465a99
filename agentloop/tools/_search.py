"""The tool by which a model finds deferred tools, where its provider has no search of its own.

SQLite's full-text search does the ranking: BM25 over stemmed words.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from agentloop.provider import TOOL_SEARCH, ToolSchema
from agentloop.tools._tool import tool

MAX_FOUND = 5
MAX_QUERY_WORDS = 200

# Chinese, Japanese and Thai have no spaces, so each of their characters counts as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+"
_CAMEL_HUMP = r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])"
_CREATE = "CREATE VIRTUAL TABLE tools USING fts5(name, description, parameters, tokenize=porter)"
# A word counts for most in the name, and for least in a parameter.
_SELECT = "SELECT rowid FROM tools WHERE tools MATCH ? ORDER BY bm25(tools, 3, 2, 1), rowid LIMIT ?"


class Found(NamedTuple):
    """The names of the tools that a search has found."""

    names: tuple[str, ...]

    def __str__(self) -> str:
        if not self.names:
            return "No tool matches. Try other words, or go on without one."
        return f"You can now call these tools: {', '.join(self.names)}."


def best_matches(query: str, tools: Sequence[ToolSchema]) -> tuple[str, ...]:
    """The names of the tools that fit a query best. A tool that it names alone comes first."""
    import sqlite3  # only a program that searches pays for loading it

    named = [each.name for each in tools if each.name == query.strip()]
    if not (words := list(dict.fromkeys(_words(query)))[:MAX_QUERY_WORDS]):
        return tuple(named)
    with closing(sqlite3.connect(":memory:")) as index:
        index.execute(_CREATE)
        index.executemany("INSERT INTO tools VALUES (?, ?, ?)", map(_columns, tools))
        any_word = " OR ".join(f'"{word}"' for word in words)
        rows = index.execute(_SELECT, (any_word, MAX_FOUND)).fetchall()
    return tuple(dict.fromkeys([*named, *(tools[row - 1].name for (row,) in rows)]))[:MAX_FOUND]


def _columns(schema: ToolSchema) -> list[str]:
    texts = schema.name, schema.description, " ".join(_wording(schema.parameters))
    return [" ".join(_words(text)) for text in texts]


def _words(text: str) -> list[str]:
    """Both `GitHub` and `github` must find either, so a word with humps counts in both forms."""
    words = []
    for word in re.findall(_WORD, text):
        pieces = [] if word.islower() else re.split(_CAMEL_HUMP, word)
        words += [word, *pieces] if len(pieces) > 1 else [word]
    return words


def _wording(node: Any) -> Iterator[str]:
    """The names, descriptions and allowed values in a schema."""
    if isinstance(node, dict):
        for keyword, value in node.items():
            if keyword == "description" and isinstance(value, str):
                yield value
            elif keyword in ("properties", "enum") and isinstance(value, Iterable):
                yield from map(str, value)
            yield from _wording(value)
    elif isinstance(node, list):
        for member in node:
            yield from _wording(member)


def _search(query: str, among: Sequence[ToolSchema]) -> Found:
    """You have more tools than you can see. Search here before you decide that a task cannot be
    done. The best matches become yours to call.

    Args:
        query: Keywords for one task, or a tool's name.
        among: The deferred tools that are on offer, which the runtime passes.
    """
    return Found(best_matches(query, among))


search_tool = tool(partial(_search, among=()), name=TOOL_SEARCH, idempotent=True)
