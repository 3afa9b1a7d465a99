"""The pytest plugin: the fixture `recorded`, and the setting that forbids real model calls.

pytest imports this in every run, in any project. So the wheel has it as the top-level module
`agentloop_pytest`, and it imports agentloop only when it is used.
"""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from agentloop.client import Client
    from agentloop.provider import LLMClient


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add --record-llm and forbid_real_calls."""
    parser.getgroup("agentloop").addoption(
        "--record-llm",
        choices=("new", "all"),
        help="call real models for the fixture `recorded`: where no recording exists, or for all",
    )
    parser.addini("forbid_real_calls", "make every call of a real model an error", "bool", False)


def pytest_configure(config: pytest.Config) -> None:
    """Forbid real calls for the whole session, collection included, if the setting says so."""
    config.addinivalue_line("markers", "real_calls: may call a model despite forbid_real_calls")
    if config.getini("forbid_real_calls"):
        from agentloop.testing import real_calls

        session = ExitStack()
        session.enter_context(real_calls(False))
        config.add_cleanup(session.close)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    """Exempt a marked test, with its fixtures."""
    if not item.get_closest_marker("real_calls"):
        return (yield)
    from agentloop.testing import real_calls

    with real_calls(True):
        return (yield)


def _from_environment() -> Client:
    from agentloop import Settings, build_client

    return build_client(Settings.from_env(os.environ))


@pytest.fixture
def recorded(request: pytest.FixtureRequest) -> Iterator[Callable[..., Client]]:
    """`recorded(make_client=..., secrets=())` gives a client that replays this test's recording.

    With --record-llm it records `make_client()` instead, by default the environment's provider.
    """
    from agentloop.testing import Recorder, Replay, real_calls

    wanted, numbers = request.config.getoption("record_llm"), count(1)

    def client(
        make_client: Callable[[], LLMClient] = _from_environment, *, secrets: Iterable[str] = ()
    ) -> Client:
        path = _path(request, next(numbers))
        if wanted != "all" and path.exists():
            return Replay(path, secrets=secrets)
        if not wanted:
            pytest.fail(f"There is no recording {path}: run pytest --record-llm=new.", False)
        opened.enter_context(real_calls(True))
        recorder = opened.enter_context(Recorder(make_client(), path, secrets=secrets))
        opened.callback(recorder.save)
        return recorder

    with ExitStack() as opened:
        yield client


def _path(request: pytest.FixtureRequest, number: int) -> Path:
    name = request.node.nodeid.partition("::")[2].replace("::", ".")
    if not re.fullmatch(r"[\w.]{1,100}", name):  # the checksum keeps cleaned names apart
        legible = re.sub(r"[^\w.]+", "-", name)[:100].strip("-")
        name = f"{legible}-{zlib.crc32(name.encode()):08x}"
    suffix = f"-{number}" if number > 1 else ""
    return request.path.parent / "recordings" / request.path.stem / f"{name}{suffix}.json"
