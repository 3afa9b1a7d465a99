"""Fixtures for the tests of the core and of every plugin."""

import os
from pathlib import Path

import pytest
from hypothesis import settings

from agentloop.testing import MODES, ScriptedServer

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(params=MODES, ids=str)
def mode(request):
    """Runs a test as sync and async, plain and streamed."""
    return request.param


@pytest.fixture
def server():
    with ScriptedServer() as scripted:
        yield scripted


@pytest.fixture
def recordings():
    """The folder of third-party provider traffic, which is not part of this project."""
    if "AGENTLOOP_RECORDINGS" not in os.environ:
        pytest.skip("AGENTLOOP_RECORDINGS does not name a folder of recorded provider traffic")
    return Path(os.environ["AGENTLOOP_RECORDINGS"])
