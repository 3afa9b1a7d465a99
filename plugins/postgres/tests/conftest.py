import os

import pytest
from agentloop_postgres import PostgresStore
from postgres_server import pgbouncer, postgres_server


@pytest.fixture(scope="session")
def postgres():
    with postgres_server() as server:
        yield server


@pytest.fixture(scope="session")
def pooler(postgres):
    with pgbouncer(postgres) as server:
        yield server


@pytest.fixture
def schema():
    return f"test_{os.urandom(6).hex()}"


@pytest.fixture
def store(postgres, schema):
    with PostgresStore(postgres.url, schema=schema) as opened:
        yield opened
