from functools import partial

import pytest
from agentloop_sqlite import SQLiteStore

from agentloop.testing.conformance import DatabaseStoreConformance


class TestSQLite(DatabaseStoreConformance):
    @pytest.fixture
    def opener(self, path):
        return partial(SQLiteStore, path)
