"""Opening the store: its settings, its schema, its password and its connections."""

import asyncio
import multiprocessing
import socket
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
from agentloop_postgres import PostgresStore
from agentloop_postgres.columns import decompress
from postgres_server import PASSWORD, url_of

from agentloop import Agent
from agentloop.errors import ConfigurationError, StoreError
from agentloop.store import open_store
from agentloop.testing import FakeClient, call

needs_server = pytest.mark.postgres


def say_hello(store, conversation_id="c"):
    return Agent(client=FakeClient("Hi."), store=store).run(
        "Hello", conversation_id=conversation_id
    )


def all_that_is_said(error):
    chained = [error.__cause__, error.__context__]
    return "".join(traceback.format_exception_only(error)) + repr(chained)


@pytest.mark.parametrize(
    "dsn",
    [
        "postgresql://me:hunter2@two@127.0.0.1:{port}/db",
        "postgresql://127.0.0.1:hunter2/two@127.0.0.1:{port}/db",
        "postgresql://me:hunter2%zz@127.0.0.1:{port}/db",
        "postgresql://me:hunter2@[127.0.0.1:{port}/db",
        "host=127.0.0.1 port={port} password=two hunter2",
        "postgresql://me:hunter2@127.0.0.1:{port}/db",
        "postgresql://127.0.0.1:{port}/db?password=hunter2&sslmode=hunter2",
        "host=127.0.0.1 port={port} password=hunter2",
    ],
)
def test_a_connection_string_that_fails_does_not_show_its_password(dsn):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        with pytest.raises((ConfigurationError, StoreError)) as caught:
            PostgresStore(dsn.format(port=refusing.getsockname()[1]))
    assert "hunter2" not in all_that_is_said(caught.value)


@pytest.mark.parametrize(
    "setting",
    [
        {"schema": 'x"; DROP SCHEMA public; --'},
        {"max_connections": 0},
        {"lease_seconds": 0},
        {"outage_seconds": float("nan")},
    ],
)
def test_a_setting_that_cannot_work_is_refused_by_name(setting):
    with pytest.raises(ConfigurationError, match=next(iter(setting))):
        PostgresStore("postgresql://127.0.0.1/db", **setting)


def test_a_row_that_schema_version_1_wrote_can_be_read():
    row = bytes.fromhex("787d7dae3a37c370852136670000fa030d3c")
    assert decompress(row, "c") == '{"call_id":"call_1","withdrawn":false}'


@needs_server
def test_a_wrong_password_is_named_as_the_cause_and_not_shown(postgres):
    with pytest.raises(StoreError, match="password authentication failed") as caught:
        PostgresStore(url_of(postgres.port, password="hunter2"))
    assert "hunter2" not in all_that_is_said(caught.value)


@needs_server
@pytest.mark.parametrize("scheme", ["postgresql", "postgres"])
def test_a_url_finds_the_store(postgres, scheme):
    with open_store(postgres.url.replace("postgresql", scheme)) as store:
        assert say_hello(store, scheme) == "Hi."
        assert repr(store) == f"PostgresStore('postgresql://127.0.0.1:{postgres.port}/postgres')"
    with pytest.raises(StoreError, match="is closed") as caught:
        store.load(scheme)
    assert PASSWORD not in all_that_is_said(caught.value)


@needs_server
@pytest.mark.parametrize("way", ["postgres", "pooler"])
def test_many_servers_can_make_the_schema_at_once(request, way, schema):
    url, together = request.getfixturevalue(way).url, threading.Barrier(12)

    def start(number):
        together.wait()
        with PostgresStore(url, schema=schema) as store:
            return say_hello(store, str(number))

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(start, range(12))) == ["Hi."] * 12


@needs_server
def test_a_newer_schema_is_refused(postgres, store, schema):
    postgres.execute(f"INSERT INTO {schema}.agentloop_versions VALUES (99)")
    with pytest.raises(StoreError, match=r"version 99.*Upgrade"):
        PostgresStore(postgres.url, schema=schema)


@needs_server
def test_a_role_that_may_create_nothing_can_use_tables_that_are_there(postgres, schema):
    postgres.execute(f"CREATE ROLE {schema} LOGIN PASSWORD '{PASSWORD}'")
    url = url_of(postgres.port, user=schema)
    with pytest.raises(StoreError, match="right to create the schema"):
        PostgresStore(url, schema=schema)
    PostgresStore(postgres.url, schema=schema).close()
    postgres.execute(
        f"GRANT USAGE ON SCHEMA {schema} TO {schema};"
        f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO {schema}"
    )
    with PostgresStore(url, schema=schema) as store:
        assert say_hello(store) == "Hi."


@needs_server
@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM {0} WHERE length = (SELECT min(length) FROM {0})",
        "DELETE FROM {0} WHERE length = (SELECT max(length) FROM {0})",
        "UPDATE {0} SET body = set_byte(body, 20, get_byte(body, 20) # 1)",
        "UPDATE {0} SET body = substr(body, 1, length(body) - 1)",
    ],
)
def test_a_damaged_conversation_is_refused(postgres, store, schema, damage):
    say_hello(store)
    postgres.execute(damage.format(f"{schema}.entries"))
    with pytest.raises(StoreError, match="'c' is damaged"):
        say_hello(store)
    store.delete("c")


@needs_server
def test_a_thousand_live_runs_share_a_few_connections_and_threads(postgres, schema):
    async def run_all(store):
        arrived, everyone = asyncio.Barrier(1001), asyncio.Event()

        async def wait() -> str:
            await arrived.wait()
            await everyone.wait()
            return "Over."

        agents = [
            Agent([wait], client=FakeClient(call("wait"), "Done."), store=store)
            for _ in range(1000)
        ]
        runs = asyncio.gather(*(agent.arun("Hello") for agent in agents))
        await arrived.wait()
        live = len(store.conversations(status="running", limit=2000))
        connections = postgres.execute(
            "SELECT 1 FROM pg_stat_activity WHERE application_name = %s", [schema]
        )
        threads = [each for each in threading.enumerate() if each.name.startswith("agentloop-")]
        everyone.set()
        return live, len(connections), len(threads), set(await runs)

    url = f"{postgres.url}?application_name={schema}"
    with PostgresStore(url, schema=schema, max_connections=4) as store:
        before = sum(each.name.startswith("agentloop-") for each in threading.enumerate())
        live, connections, threads, answers = asyncio.run(run_all(store))
    assert (live, answers) == (1000, {"Done."})
    assert connections <= 4
    assert threads - before <= 2


@needs_server
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_forked_children_share_the_store_object_with_their_parent(store):
    def work(name):
        for _ in range(10):
            say_hello(store, name)

    work("parent")
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=work, args=(name,)) for name in "ab"]
    for child in children:
        child.start()
    work("parent")
    for child in children:
        child.join()
    assert [len(store.summaries(name)) for name in ("a", "b", "parent")] == [10, 10, 20]


@needs_server
def test_a_store_that_is_left_open_does_not_disturb_the_exit(postgres, store, schema):
    program = (
        "import sys, agentloop.testing, agentloop_postgres\n"
        "store = agentloop_postgres.PostgresStore(sys.argv[1], schema=sys.argv[2])\n"
        "agentloop.Agent(client=agentloop.testing.FakeClient('Hi.'), store=store).run('Hello')"
    )
    command = [sys.executable, "-c", program, postgres.url, schema]
    ended = subprocess.run(command, capture_output=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (0, b"")
    assert len(store.conversations(status="completed")) == 1
