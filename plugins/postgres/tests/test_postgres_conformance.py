from functools import partial

import pytest
from agentloop_postgres import PostgresStore

from agentloop.testing.conformance import DatabaseStoreConformance

pytestmark = pytest.mark.postgres


class TestPostgres(DatabaseStoreConformance):
    lapse_seconds = 2.0

    @pytest.fixture(params=["postgres", "pooler"])
    def opener(self, request, schema):
        url = request.getfixturevalue(request.param).url
        return partial(PostgresStore, url, schema=schema, lease_seconds=self.lapse_seconds)
