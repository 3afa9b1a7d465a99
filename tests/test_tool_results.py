"""Whatever a tool returns, the model gets all of its data as JSON."""

import ipaddress
import itertools
import json
import sqlite3
from collections import ChainMap, UserString, deque, namedtuple
from contextlib import closing
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from enum import Flag
from fractions import Fraction
from pathlib import PurePosixPath
from types import SimpleNamespace
from typing import Any

import httpx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, SecretStr, computed_field

from agentloop.testing import call
from agentloop.tools import result_of
from agentloop.transcript import ImagePart, TextPart

IMAGE = ImagePart.from_bytes(b"png", "image/png")
Access = Flag("Access", "READ WRITE")


def written(value):
    return json.loads(result_of(call("look"), value).content, parse_constant=pytest.fail)


@dataclass
class Box:
    item: Any


class Account(BaseModel):
    item: Any = Field(serialization_alias="Item")
    pin: SecretStr = SecretStr("1234")
    hidden: str = Field("hidden", exclude=True)


class Unlucky(Account):
    @computed_field
    def ratio(self) -> float:
        return 1 / 0


class Plain:
    def __init__(self):
        self.name, self.api_key, self._cache = "tea", "sk-1234567", 1


class Slotted:
    __slots__ = ("name",)

    def __init__(self):
        self.name = "tea"


class Page(list):
    def __str__(self):
        return "A page"


class Unprintable:
    def __str__(self):
        raise RuntimeError("secret")


def breaking():
    yield 1
    raise OSError("secret")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([date(2026, 1, 2), timedelta(days=1)], ["2026-01-02", "P1D"]),
        ([Decimal("1.10"), Fraction(1, 3), PurePosixPath("/a")], ["1.10", "1/3", "/a"]),
        ([float("nan"), float("-inf"), 2**70], ["NaN", "-Infinity", 2**70]),
        ([b"text", b"\xff\x00"], ["text", {"base64": "/wA="}]),
        (["caf\udce9", "é", UserString("ab")], ["caf\udce9", "é", "ab"]),
        ({1: 5, "1": 6, (2, 3): 7, None: 8}, {"1": 5, "1 (2)": 6, "2,3": 7, "null": 8}),
        ([deque([1]), range(2), {3}, {"a": 4}.values()], [[1], [0, 1], [3], [4]]),
        (ChainMap({"a": 1}, {"b": 2}), {"a": 1, "b": 2}),
        (namedtuple("Point", "x y")(1, 2), {"x": 1, "y": 2}),
        ([Access.READ | Access.WRITE, ipaddress.ip_network("10.0.0.0/8")], [3, "10.0.0.0/8"]),
        ([SimpleNamespace(a=1), Plain()], [{"a": 1}, {"name": "tea"}]),
        (Page([Slotted()]), [{"name": "tea"}]),
        (httpx.Response(404, text="Gone"), {"status_code": 404, "text": "Gone"}),
        (Box(np.arange(2000)), {"item": list(range(2000))}),
        (Account(item=np.arange(2000)), {"Item": list(range(2000)), "pin": "**********"}),
        (Account(item=b"\xff"), {"Item": {"base64": "/w=="}, "pin": "**********"}),
        (
            {np.int64(1): [np.bool_(False), np.float64("nan"), np.str_("a")]},
            {"1": [False, "NaN", "a"]},
        ),
        (np.array(["2026-01-02"], "datetime64[ns]"), ["2026-01-02T00:00:00.000000000"]),
        (np.array([(1, 0.5)], [("n", int), ("x", np.longdouble)]), [{"n": 1, "x": "0.5"}]),
        (pd.DataFrame({"n": range(100), "x": 0.5}), [{"n": n, "x": 0.5} for n in range(100)]),
        (pd.DataFrame([[1, 2]], ["r"], ["a", "a"]), [{"index": "r", "a": 1, "a (2)": 2}]),
        (
            pd.DataFrame({"t": pd.to_datetime(["2026-01-02", None]), "x": [None, 1.5]}),
            [{"t": "2026-01-02T00:00:00", "x": None}, {"t": None, "x": 1.5}],
        ),
        (
            pd.DataFrame({"a": ["p"], "b": [1], "x": [2]}).groupby(["a", "b"]).agg(["sum"]),
            [{"a": "p", "b": 1, "x,sum": 2}],
        ),
        (pd.Series(["a", "b", "a"]).value_counts(), {"a": 2, "b": 1}),
        ([pd.Series([1, 2]), pd.Index(["a"]), pd.NA, pd.NaT], [[1, 2], ["a"], None, None]),
    ],
)
def test_all_the_data_arrives(value, expected):
    assert written(value) == expected


def test_database_rows_keep_their_names():
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        rows = database.execute("select 1 as id, 2 as id, x'ff' as photo")
        assert written(rows) == [{"id": 1, "id (2)": 2, "photo": {"base64": "/w=="}}]


def test_one_bad_value_never_costs_the_rest(caplog):
    loop, deep = [], []
    loop.append(loop)
    for _ in range(5000):
        deep = [deep]
    row = {"odd": Unprintable(), "loop": loop, "cut": breaking(), "model": Unlucky(item=1)}
    result = written({**row, "deep": deep, "huge": 10**5000, "id": 7})
    assert result["odd"] == "[A Unprintable that cannot be written: RuntimeError]"
    assert result["loop"] == ["[The enclosing list again]"]
    assert result["cut"] == [1, "[The rest cannot be read: OSError]"]
    assert list(result["model"]) == ["Item", "pin", "ratio"]
    assert (result["model"]["Item"], int(result["huge"], 16), result["id"]) == (1, 10**5000, 7)
    assert len(caplog.records) == 1
    assert "secret" not in caplog.text


def test_an_endless_iterator_is_cut_and_says_so():
    assert written(itertools.repeat(0))[-2:] == [0, "[Only the first 1,000,000 items were read]"]


def test_media_is_found_inside_data_and_beside_text():
    nested = result_of(call("look"), {"chart": Box(IMAGE)})
    assert (nested.content, nested.media) == (
        '{"chart":{"item":"[Attachment 1: image]"}}',
        (IMAGE,),
    )
    beside = result_of(call("look"), [TextPart(text="See"), IMAGE, {"n": 1}])
    assert (beside.content, beside.media) == ('See\n{"n":1}', (IMAGE,))


LEAVES = st.none() | st.integers() | st.floats() | st.binary() | st.dates() | st.decimals(0, 9)
LEAVES |= st.text(st.characters()) | st.complex_numbers() | st.uuids() | st.builds(Unprintable)
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner) | st.dictionaries(LEAVES, inner) | st.builds(Box, inner)
)


@given(VALUES)
@settings(derandomize=True, deadline=None, max_examples=60)
def test_any_value_gives_json_and_spares_its_neighbour(value):
    assert written([value, "neighbour"])[1] == "neighbour"
