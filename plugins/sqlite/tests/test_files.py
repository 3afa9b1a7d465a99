"""The files on disk: who may read them, and newer, foreign and damaged ones."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from agentloop_sqlite import SQLiteStore

from agentloop import Agent, Transcript, tool
from agentloop.errors import ConfigurationError, StoreError
from agentloop.store import open_store
from agentloop.testing import FakeClient, call

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def filled(path):
    return shutil.copyfile(FIXTURES / "version-1.db", path)


def alter(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


@pytest.mark.parametrize("touched", [False, True])
def test_every_file_is_private_whatever_the_umask(tmp_path, touched):
    path, umask = tmp_path / "data" / "agent.db", os.umask(0)
    try:
        if touched:
            path.parent.mkdir(0o700)
            path.touch()
        with SQLiteStore(path) as store:
            Agent(client=FakeClient("Hi."), store=store).run("Hello")
            modes = {file.name: file.stat().st_mode & 0o777 for file in tmp_path.rglob("*")}
    finally:
        os.umask(umask)
    assert modes.pop("data") == 0o700
    assert modes == {f"agent.db{suffix}": 0o600 for suffix in ("", "-wal", "-shm", "-lock")}


def test_a_path_is_taken_as_typed_and_outlasts_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with SQLiteStore("~/my data/é?#%.db") as first, SQLiteStore("my data/é?#%.db") as second:
        monkeypatch.chdir(tmp_path / "my data")
        Agent(client=FakeClient("Hi."), store=second).run("Hello")
        assert len(first.conversations()) == 1


@pytest.mark.parametrize("form", ["{name}", "{path}", "sqlite:///{name}", "sqlite:///{path}"])
def test_a_path_or_a_url_finds_the_store(path, form, monkeypatch):
    monkeypatch.chdir(path.parent)
    with open_store(form.format(name=path.name, path=path)) as store:
        assert store.path == str(path)


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("sqlite://agent.db", "names no host"),
        ("mysql://me:hunter2@127.0.0.1/db", "'mysql'.*sqlite"),
    ],
)
def test_a_url_that_names_no_store_is_refused_without_being_quoted(url, complaint):
    with pytest.raises(ConfigurationError, match=complaint) as caught:
        open_store(url)
    assert "hunter2" not in str(caught.value)


def test_a_path_that_cannot_be_a_store_is_refused(tmp_path):
    with pytest.raises(ConfigurationError, match="path of a file"):
        SQLiteStore(":memory:")
    with pytest.raises(StoreError, match="must name a file"):
        SQLiteStore(tmp_path)


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda path: alter(path, "PRAGMA user_version = 99"), "version 99.*Upgrade"),
        (lambda path: alter(path, "PRAGMA application_id = 0"), "another program's"),
        (lambda path: path.write_text("Notes, not a database. " * 20), "other kind of file"),
        (lambda path: os.truncate(path, 10_000), "damaged"),
    ],
    ids=["newer", "foreign", "text", "cut"],
)
def test_a_file_that_cannot_be_used_is_refused_with_the_cause_and_left_alone(
    filled, spoil, complaint
):
    spoil(filled)
    before = filled.read_bytes()
    with pytest.raises(StoreError, match=complaint):
        SQLiteStore(filled)
    assert filled.read_bytes() == before


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(path.read_bytes().replace(b"the policy", b"the pol\xffcy")),
        lambda path: alter(
            path, 'DELETE FROM entries WHERE body LIKE \'{"call_id":"call_charge%\''
        ),
    ],
    ids=["changed byte", "lost tool start"],
)
def test_a_damaged_conversation_is_refused_and_the_others_still_open(filled, spoil):
    spoil(filled)
    with SQLiteStore(filled) as store:
        with pytest.raises(StoreError, match="'crashed' is damaged"):
            Agent(client=FakeClient(), store=store).converse(
                Transcript(), conversation_id="crashed"
            )
        assert store.load("finished").messages[-1].text == "Done."
        store.delete("crashed")


def test_a_damaged_summary_is_refused(filled):
    alter(filled, "UPDATE summaries SET body = replace(body, 'completed', 'cxmpleted')")
    with SQLiteStore(filled) as store, pytest.raises(StoreError, match="damaged: status"):
        store.summaries("finished")


@pytest.mark.parametrize("suffix", ["", "-wal"])
def test_a_run_stops_before_its_next_call_if_a_file_is_removed(mode, store, path, suffix):
    ran = []

    def remove_file(request):
        os.remove(f"{path}{suffix}")
        return call("act")

    act = tool(lambda: ran.append(True), name="act")
    with pytest.raises(StoreError, match="removed or replaced") as caught:
        mode.run(Agent([act], client=FakeClient(remove_file), store=store))
    assert ran == []
    assert len(caught.value.transcript.pending_tool_calls()) == 1
