"""Answers that are lost or late, a database that goes away, and what its files hold afterwards."""

import time
from contextlib import closing
from itertools import count

import pytest
from agentloop_postgres import PostgresStore
from agentloop_postgres.columns import compress
from lossy_proxy import LossyProxy
from postgres_server import url_of
from scenes import results
from waits import wait_until

from agentloop import Agent, Deny, Transcript, hookimpl, tool
from agentloop.errors import ApprovalRequired, Blocked, ConversationBusy, StoreError
from agentloop.summary import ConversationContext
from agentloop.testing import FakeClient, call
from agentloop.transcript import OUTCOME_UNKNOWN, Message, ToolResultPart, ToolStart

pytestmark = pytest.mark.postgres


def holds(request, entry):
    """Whether this request to the database appends just that entry."""
    return compress(entry.model_dump_json()) in request


@pytest.fixture
def proxy(postgres):
    with closing(LossyProxy(postgres.port)) as opened:
        yield opened


def behind(proxy, schema, **settings):
    return PostgresStore(url_of(proxy.port), schema=schema, **settings)


def paying(store, payments, *replies, **options):
    pay = tool(lambda: payments.append("paid") or "Paid.", name="pay", **options)
    return Agent([pay], client=FakeClient(*replies), store=store)


def test_the_answer_to_every_statement_may_be_lost_once(mode, proxy, store, schema):
    payments, numbers, lost = [], count(), []

    def lose_every_other(request):
        if schema.encode() in request and b"letters" not in request and next(numbers) % 2 == 0:
            lost.append(request)
            return True

    with behind(proxy, schema) as lossy:
        proxy.on_answer = lose_every_other
        agent = paying(lossy, payments, asked := call("pay"), "Done.", needs_approval=True)
        with pytest.raises(ApprovalRequired):
            mode.run(agent, conversation_id="c")
        with pytest.raises(Exception, match="typo"):
            mode.run(agent, Transcript(), conversation_id="c", decisions={"typo": True})
        assert store.info("c").status == "awaiting_approval"
        result = mode.run(agent, Transcript(), conversation_id="c", decisions={asked.id: True})
        assert (payments, store.load("c")) == (["paid"], result.transcript)
        endings = [summary.status for summary in store.summaries("c")]
        assert endings == ["awaiting_approval", "error", "completed"]
        lossy.delete("c")
    assert "c" not in store
    assert any(holds(request, ToolStart(call_id=asked.id)) for request in lost)


def test_a_write_that_was_given_up_but_committed_is_not_stored_twice(proxy, store, schema):
    payments, asked = [], call("pay")
    paid = ToolResultPart(call_id=asked.id, tool_name="pay", content="Paid.")
    with behind(proxy, schema, outage_seconds=0.3) as lossy:
        proxy.on_answer = lambda request: holds(request, paid)
        with pytest.raises(StoreError) as caught:
            paying(lossy, payments, asked).run("Hello", conversation_id="c")
    assert store.load("c") == caught.value.transcript
    assert paying(store, payments, "Done.").run_result(caught.value.transcript).text == "Done."
    assert payments == ["paid"]


def test_a_holder_that_wakes_after_its_lease_starts_no_tool(proxy, store, schema):
    payments, asked = [], call("pay")

    def freeze_at_the_start_of_the_tool(request):
        if holds(request, ToolStart(call_id=asked.id)):
            proxy.on_answer = lambda request: False
            time.sleep(1.2)  # with the only connection, so the lease is not renewed
            paying(store, payments, "Taken over.").recover()

    with behind(proxy, schema, lease_seconds=1, max_connections=1) as frozen:
        proxy.on_answer = freeze_at_the_start_of_the_tool
        with pytest.raises(ConversationBusy, match="no longer holds"):
            paying(frozen, payments, asked).run("Hello", conversation_id="c")
    assert payments == []
    assert [result.content for result in results(store.load("c"))] == [OUTCOME_UNKNOWN]
    assert store.info("c").status == "completed"


@pytest.mark.parametrize("way", ["postgres", "pooler"])
def test_a_run_outlasts_a_crash_of_the_database_that_is_longer_than_its_lease(
    request, way, postgres, store, schema
):
    statuses = []

    def crash() -> str:
        postgres.stop()
        time.sleep(2.2)
        postgres.start()
        statuses.append(store.info("c").status)
        return "Survived."

    url = request.getfixturevalue(way).url
    with PostgresStore(url, schema=schema, lease_seconds=2) as own:
        agent = Agent([crash], client=FakeClient(call("crash"), "Done."), store=own)
        result = agent.run_result("Hello", conversation_id="c")
    assert statuses == ["running"]
    assert store.load("c") == result.transcript
    assert [each.content for each in results(result.transcript)] == ["Survived."]


def test_a_lease_gets_one_fresh_term_however_long_the_database_took_to_recover(
    postgres, store, schema
):
    with PostgresStore(postgres.url, schema=schema, lease_seconds=1) as silent:
        context = ConversationContext(conversation_id="c", provider="", model="", iteration_limit=1)
        silent.claim(context).append([Message.from_prompt("Hello")])
    postgres.stop()
    postgres.start()
    time.sleep(1.2)
    assert store.info("c").status == "running"
    wait_until(lambda: store.conversations(status="interrupted"))


def test_a_database_that_stays_down_stops_the_run_before_its_tool(postgres, schema):
    payments = []
    with PostgresStore(postgres.url, schema=schema, lease_seconds=1, outage_seconds=0.2) as store:
        agent = paying(store, payments, lambda request: postgres.stop() or call("pay"), "Done.")
        try:
            with pytest.raises(StoreError, match=f"127.0.0.1:{postgres.port}") as caught:
                agent.run("Hello", conversation_id="c")
        finally:
            postgres.start()
        assert payments == []
        wait_until(lambda: store.info("c").status == "interrupted")
        assert agent.run_result(caught.value.transcript).text == "Done."
    assert payments == ["paid"]


def test_what_a_guard_takes_from_a_sent_message_is_in_no_file(postgres, store, schema):
    class Guard:
        @hookimpl
        def before_prompt(self, message):
            if message.text.startswith("Deny"):
                return Deny(message.text)
            return Message.from_prompt(message.text.replace("canary", "sparrow"))

    def chat() -> None:
        sender.send("c", "A canary.")
        with pytest.raises(Blocked, match="canary"):
            sender.send("c", "Deny this canary.")

    with PostgresStore(postgres.url, schema=schema) as sender:
        agent = Agent(
            [chat], client=FakeClient(call("chat"), "Done."), store=store, hooks=[Guard()]
        )
        assert not results(agent.run_result("Hi", conversation_id="c").transcript)[0].is_error
    files = [file.read_bytes() for file in (postgres.folder / "data/pg_wal").glob("0*")]
    assert store.load("c").messages[-2].text == "A sparrow."
    assert not any("canary" in entry.model_dump_json() for entry in store.entries("c"))
    assert any(schema.encode() in content for content in files)
    assert not any(b"canary" in content for content in files)
    assert postgres.execute(f"SELECT count(*) FROM {schema}.letters") == [(0,)]
