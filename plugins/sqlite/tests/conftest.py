import pytest
from agentloop_sqlite import SQLiteStore


@pytest.fixture
def path(tmp_path):
    return tmp_path / "agent.db"


@pytest.fixture
def store(path):
    with SQLiteStore(path) as opened:
        yield opened
