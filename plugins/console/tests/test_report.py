"""The `report` page: its figures, and that foreign text stays text."""

from html.parser import HTMLParser
from pathlib import Path

from agentloop_console.report import waterfall
from agentloop_openai.testing import chat_reply
from agentloop_sqlite import SQLiteStore
from scenes import add, reply

from agentloop import Agent
from agentloop.provider import Usage
from agentloop.summary import ConversationSummary, Span
from agentloop.testing import FakeClient, Reply, call
from agentloop.transcript import Charge

MARKUP = '"></pre><script>alert(1)</script><img src=x>'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self._texts = set(), set(), []
        self.feed(html)
        self.text = " ".join(" ".join(self._texts).split())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self._texts.append(data)


def test_the_page_shows_attempts_waits_and_tools_but_no_content(agentloop, server):
    server.add(Reply("", 429), chat_reply(call("add", a=1, b=2), call("add", a="private")))
    server.add(chat_reply("private"))
    agentloop("run", "-t", "tools.py", "private")
    assert agentloop("report").code == 0
    text = Page(Path("agentloop-report.html").read_text()).text
    for words in ("completed 1", "add 2 1", "RateLimited status 1", "model call 1: RateLimited"):
        assert words in text
    for words in ("wait to retry", "model call 1, attempt 2", "add: failed", "model call 2"):
        assert words in text
    assert "private" not in text
    assert "private" in agentloop("report", "--content", "-o", "-").out


def test_totals_mix_cache_conventions_and_own_up_to_missing_prices(agentloop):
    usages = [
        Usage(input_tokens=100, cache_read_tokens=900, cost_usd=1.25),
        Usage(input_tokens=1000, cache_read_tokens=100, input_includes_cached=True, cost_usd=0.5),
        Usage(input_tokens=5000),
    ]
    with SQLiteStore("app.db") as store:
        for usage in usages:
            Agent(client=FakeClient(reply("Yes.", usage=usage)), store=store).run("Go")
    text = Page(agentloop("report", "--store", "app.db", "-o", "-").out).text
    for words in ("Tokens 7,000", "Cost $1.75+ 1 model without a price", "Cache hit rate 50%"):
        assert words in text
    assert "The newest 2 " in Page(agentloop("report", "--store=app.db", "-n2", "-o-").out).text


def test_runs_marks_a_cost_that_leaves_out_tokens(agentloop):
    with SQLiteStore("app.db") as store:
        for usage in Usage(input_tokens=100, cost_usd=1.25), Usage(input_tokens=100):
            agent = Agent(client=FakeClient(reply("Yes.", usage=usage)), store=store)
            agent.run("Go", conversation_id="mixed")
    assert " $1.25+ " in agentloop("runs", "--store", "app.db").out
    assert agentloop("runs", "--store", "app.db", "--json").json[0]["cost_usd"] is None


def test_the_model_calls_of_a_run_that_left_no_summary_are_counted(agentloop):
    with SQLiteStore("app.db") as store:
        summary = Agent(client=FakeClient("Yes."), store=store).run_result("Go").summary
        claim = store.claim(summary)
        claim.append([Charge(provider="fake", model="fake-model", usage=Usage(input_tokens=7))])
        text = Page(agentloop("report", "--store", "app.db", "-o", "-").out).text
        claim.release(summary)
    assert "Model calls 2 " in text


def test_markup_stays_text_and_nothing_is_loaded(agentloop):
    client = FakeClient([MARKUP, call(MARKUP, x=MARKUP)], MARKUP, name=MARKUP, model=MARKUP)
    with SQLiteStore("app.db") as store:
        agent = Agent([add], client=client, store=store, name=MARKUP)
        summary = agent.run_result(MARKUP, conversation_id=MARKUP).summary
        named = {"tool_calls": {MARKUP: 1}, "error_type": MARKUP}
        spans = (Span(kind="tool", name=MARKUP, start_seconds=0, seconds=0),)
        store.claim(summary).release(summary.model_copy(update={**named, "spans": spans}))
    page = Page(agentloop("report", "--store", "app.db", "--content", "-o", "-").out)
    assert f"{MARKUP} 1 0" in page.text
    assert not page.tags & {"script", "img", "link", "a"}
    assert not page.attributes & {"src", "href"}


def test_bars_stand_where_their_spans_were_and_end_with_the_run():
    spans = (
        Span(kind="attempt", name="RateLimited", ok=False, start_seconds=0, seconds=1),
        Span(kind="wait", start_seconds=1, seconds=60),
    )
    facts = {"conversation_id": "c", "provider": "p", "model": "m", "iteration_limit": 1}
    summary = ConversationSummary(**facts, status="cancelled", elapsed_seconds=4, spans=spans)
    bars = [(bar.kind, bar.left, bar.width) for bar in waterfall(summary)]
    assert bars == [("failed", 0, 25), ("wait", 25, 75)]


def test_it_overwrites_only_a_page_and_says_when_there_is_nothing(agentloop):
    assert "in .html" in agentloop("report", "-o", "tools.py").err
    assert "nothing to report" in agentloop("report").err
