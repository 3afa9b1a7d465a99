"""One run at a time for each conversation, among threads, processes and forked children."""

import multiprocessing
import os
import signal
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import pytest
from agentloop_sqlite import SQLiteStore
from scenes import results

from agentloop import Agent, Transcript
from agentloop.errors import ConversationBusy, StoreError
from agentloop.summary import ConversationContext, ConversationSummary
from agentloop.testing import FakeClient, call
from agentloop.transcript import Message

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")

CONTEXT = ConversationContext(conversation_id="c", provider="p", model="m", iteration_limit=1)
SUMMARY = ConversationSummary(**vars(CONTEXT), status="completed")
HELLO = Message.from_prompt("Hello", id="hello")

fork = multiprocessing.get_context("fork")

HOLDER = """
import os, sys
from agentloop import Agent
from agentloop.testing import FakeClient
from agentloop_sqlite import SQLiteStore

def answer(request):
    if os.fork() == 0:  # a child that outlives the holder
        print("holding", flush=True)  # only now has it closed its copy of the lock
        os.read(0, 1)
        os._exit(0)
    os.read(0, 1)
    return "Late."

agent = Agent(client=FakeClient(answer), store=SQLiteStore(sys.argv[1]))
try:
    agent.run("Hello", conversation_id="c")
except Exception as error:
    print(error)
"""


@contextmanager
def holder(path):
    """A process that is in the middle of the conversation "c", until its input is closed."""
    command = [sys.executable, "-W", "ignore", "-c", HOLDER, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"holding\n"
        try:
            yield process
        finally:
            process.kill()


def resume(store):
    agent = Agent(client=FakeClient("Resumed."), store=store)
    return agent.run_result(Transcript(), conversation_id="c").text


def statuses(store, **filters):
    return [info.status for info in store.conversations(**filters)]


def in_children(number, work):
    children = [fork.Process(target=work, args=(place,)) for place in range(number)]
    for child in children:
        child.start()
    return children


def exit_codes(children):
    for child in children:
        child.join()
    return {child.exitcode for child in children}


def test_a_claim_holds_while_its_process_is_frozen_and_lapses_as_it_dies(store, path):
    with holder(path) as process:
        process.send_signal(signal.SIGSTOP)
        assert statuses(store) == statuses(store, status="running") == ["running"]
        assert statuses(store, status="interrupted") == []
        for action in resume, lambda store: store.delete("c"):
            with pytest.raises(ConversationBusy, match="'c'"):
                action(store)
        process.kill()
        process.wait()
        assert statuses(store) == statuses(store, status="interrupted") == ["interrupted"]
        assert statuses(store, status="running") == []
        assert resume(store) == "Resumed."


def test_a_holder_whose_lock_file_was_removed_cannot_write_after_its_successor(store, path):
    with holder(path) as process:
        os.remove(f"{path}-lock")
        resume(store)
        assert b"no longer holds" in process.communicate()[0]
    assert [message.text for message in store.load("c").messages] == ["Hello", "Resumed."]
    assert len(store.summaries("c")) == 1


def test_a_claim_outlasts_other_stores_on_the_file_and_binds_forked_children(store, path):
    def meddle(_):
        with pytest.raises(ConversationBusy, match="no longer holds"):
            claim.append([HELLO])
        with pytest.raises(ConversationBusy, match="Another run"):
            store.claim(CONTEXT)

    claim = store.claim(CONTEXT)
    (link := path.with_name("link.db")).symlink_to(path)
    with SQLiteStore(link) as other, pytest.raises(ConversationBusy):
        other.claim(CONTEXT)
    assert exit_codes(in_children(1, meddle)) == {0}
    claim.append([HELLO])
    claim.release(SUMMARY)
    assert store.load("c").messages == [HELLO]


def read_every_file(path):
    """As a tool that searches the folder does. It costs the process all its classic locks."""
    return [file.read_bytes() for file in path.parent.iterdir()]


def test_a_run_survives_a_tool_that_reads_the_folder(mode, store, path):
    visitor = (
        "import sys, agentloop.testing, agentloop_sqlite\n"
        "with agentloop_sqlite.SQLiteStore(sys.argv[1]) as store:\n"
        "    print(store.info('c').status)\n"
        "    agentloop.Agent(client=agentloop.testing.FakeClient('Hi.'), store=store).run('Hello')"
    )

    def search() -> str:
        read_every_file(path)
        with closing(sqlite3.connect(path)) as outsider:
            outsider.execute("SELECT * FROM entries").fetchall()
        return subprocess.check_output([sys.executable, "-c", visitor, path], text=True)

    agent = Agent([search], client=FakeClient(call("search"), "Done."), store=store)
    transcript = mode.run(agent, conversation_id="c").transcript
    assert [result.content for result in results(transcript)] == ["running\n"]
    with SQLiteStore(path) as reopened:
        assert (reopened.load("c"), statuses(reopened)) == (transcript, ["completed"] * 2)


def test_no_commit_is_lost_while_every_process_keeps_dropping_its_locks(path):
    def work(place):
        def drop_locks():
            while True:
                for suffix in "", "-shm", "-lock":
                    with suppress(FileNotFoundError):
                        open(f"{path}{suffix}", "rb").close()

        threading.Thread(target=drop_locks, daemon=True).start()
        sys.setswitchinterval(0.0001)
        for _ in range(10):
            with SQLiteStore(path) as store:
                for _ in range(3):
                    claim = store.claim(CONTEXT.model_copy(update={"conversation_id": str(place)}))
                    claim.append([Message.from_prompt("Filler. " * 2000)])
                    claim.release(SUMMARY)

    assert exit_codes(in_children(3, work)) == {0}
    with SQLiteStore(path) as store, closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert [len(store.load(name).messages) for name in "012"] == [30] * 3


def test_a_claim_outlasts_its_closed_store_since_a_tool_may_still_be_at_work(store, path):
    with SQLiteStore(path) as closed:
        claim = closed.claim(CONTEXT)
    with pytest.raises(ConversationBusy):
        store.claim(CONTEXT)
    with pytest.raises(StoreError, match="closed"):
        claim.release(SUMMARY)


def test_a_claim_ends_even_if_its_summary_cannot_be_stored(store, path):
    claim = store.claim(CONTEXT)
    claim.append([HELLO])
    store.close()
    with pytest.raises(StoreError, match="closed"):
        claim.release(SUMMARY)
    with SQLiteStore(path) as reopened:
        assert statuses(reopened) == ["interrupted"]
        assert resume(reopened) == "Resumed."


def count_up(store, times):
    """Add messages that each say how many came before. A shared claim would repeat a number."""
    while times:
        try:
            claim = store.claim(CONTEXT)
        except ConversationBusy:
            continue
        claim.append([Message.from_prompt(str(len(claim.transcript.messages)))])
        claim.release(SUMMARY)
        times -= 1


def test_threads_and_forked_children_take_turns_on_one_store(store, path):
    with ThreadPoolExecutor(3) as pool:
        threads = [pool.submit(count_up, store, 10) for _ in range(3)]
        children = in_children(3, lambda _: count_up(store, 10))
    assert [thread.result() for thread in threads] == [None] * 3
    store.close()  # which must not take the log away from under the children
    assert exit_codes(children) == {0}
    with SQLiteStore(path) as reopened:
        assert [int(message.text) for message in reopened.load("c").messages] == list(range(60))


def test_processes_can_make_the_file_at_the_same_moment(tmp_path):
    paths, together = [tmp_path / f"{number}.db" for number in range(5)], fork.Barrier(4)

    def work(_):
        for path in paths:
            together.wait(30)
            with SQLiteStore(path) as store:
                count_up(store, 1)

    assert exit_codes(in_children(4, work)) == {0}
    for path in paths:
        with SQLiteStore(path) as store:
            assert len(store.summaries("c")) == 4


def test_a_stream_left_open_does_not_hold_up_the_exit(store, path):
    program = (
        "import sys, agentloop.testing, agentloop_sqlite\n"
        "store = agentloop_sqlite.SQLiteStore(sys.argv[1])\n"
        "agent = agentloop.Agent(client=agentloop.testing.FakeClient('Hi.'), store=store)\n"
        "stream = agent.stream('Hello', conversation_id='c')\n"
        "next(stream), next(stream)"
    )
    ended = subprocess.run([sys.executable, "-c", program, path], capture_output=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (0, b"")
    assert resume(store) == "Resumed."
