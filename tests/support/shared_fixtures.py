"""Fixtures for the tests of the core and of every plugin."""

import gc
import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from agentloop.testing import MODES, ScriptedServer
from agentloop.waiting import AsyncioWaiter, BlockingWaiter

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


def pytest_configure():
    """A shell's background job ignores these signals, and so would the programs that we start."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)


def pytest_collection_finish():
    """Going over thousands of tests, the collector would pause for longer than some deadlines."""
    gc.freeze()


@pytest.fixture(
    params=[
        pytest.param(each, marks=() if each.is_async == each.streamed else pytest.mark.lengthy)
        for each in MODES
    ],
    ids=str,
)
def mode(request):
    """Runs a test as sync and async, plain and streamed. The quick run takes two of the four."""
    return request.param


@pytest.fixture
def server():
    with ScriptedServer() as scripted:
        yield scripted


@pytest.fixture
def recordings():
    """The folder of third-party provider traffic, which is not part of this project."""
    folder = os.environ.get("AGENTLOOP_RECORDINGS")
    if folder and any(Path(folder).glob("*/*.json")):
        return Path(folder)
    reason = "AGENTLOOP_RECORDINGS does not name a folder of recorded provider traffic"
    if folder or os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


@pytest.fixture
def skipping_clock(monkeypatch):
    """Makes `time.monotonic` jump over each wait of under 200 seconds, and counts the seconds."""
    real, clock = time.monotonic, SimpleNamespace(skipped=0.0)
    monkeypatch.setattr(time, "monotonic", lambda: real() + clock.skipped)
    # A run's wait for the reader of its stream ends as that reads on, so it must not be skipped.
    monkeypatch.setattr("agentloop._local.outbox.READER_GRACE_SECONDS", 600)
    for kind in (AsyncioWaiter, BlockingWaiter):

        async def pause(waiter, seconds, wait=kind._pause):
            if seconds < 200:
                clock.skipped += seconds
            else:
                await wait(waiter, seconds)

        monkeypatch.setattr(kind, "_pause", pause)
    return clock


@pytest.fixture(autouse=True)
def own_data_folder(monkeypatch, tmp_path_factory):
    """Keeps the command's conversations out of the real data folder."""
    monkeypatch.setenv("AGENTLOOP_HOME", str(tmp_path_factory.getbasetemp() / "agentloop-home"))
