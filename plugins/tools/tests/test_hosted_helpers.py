import pytest
from agentloop_tools import citations, hosted_calls, sources, web_fetch, web_search

from agentloop import Agent, HostedTool, Transcript, discovery
from agentloop.errors import ConfigurationError
from agentloop.testing import FakeClient
from agentloop.transcript import Citation, HostedToolPart, Message, Source, TextPart


@pytest.mark.parametrize("kind", ["web_search", "web_fetch", "code_execution"])
def test_each_entry_point_makes_its_tool_without_options(kind):
    assert discovery.load("hosted_tools", kind)() == HostedTool(kind=kind)


def test_options_are_present_only_when_set():
    search = web_search(max_uses=2, blocked_domains=[], location={"country": "gb ", "city": "Bath"})
    assert search.options == {"max_uses": 2, "location": {"country": "GB", "city": "Bath"}}
    fetch = web_fetch(blocked_domains=("a.example",), max_content_tokens=900)
    assert fetch.options == {"blocked_domains": ["a.example"], "max_content_tokens": 900}


def test_domains_are_taken_as_people_paste_them():
    pasted = [
        " HTTPS://Example.com/ ",
        "example.com.",
        "bücher.example",
        "example.org/Blog/",
        "gov",
    ]
    assert web_search(allowed_domains=iter(pasted)).options["allowed_domains"] == [
        "example.com",
        "xn--bcher-kva.example",
        "example.org/Blog",
        "gov",
    ]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"allowed_domains": "example.com"}, "must be a list"),
        ({"allowed_domains": []}, "is empty"),
        ({"allowed_domains": ["a.example"], "blocked_domains": ["b.example"]}, "not both"),
        *[
            ({"blocked_domains": [entry]}, "no domain")
            for entry in (
                "",
                "*.a.example",
                "a.example, b.example",
                "a..example",
                "a.example:80",
                7,
            )
        ],
        *[({"max_uses": count}, "whole number") for count in (0, -1, 1.5, True, "3")],
        ({"location": "London"}, "is a dict"),
        ({"location": {"town": "Bath"}}, "city, region, country, timezone"),
        ({"location": {"country": "France"}}, "two-letter code"),
        ({"location": {"timezone": "+01:00"}}, "IANA name"),
    ],
)
def test_a_bad_option_is_named(options, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        web_search(**options)


def test_a_client_without_the_kind_is_refused_when_the_agent_is_made():
    with pytest.raises(ConfigurationError, match="cannot run the hosted tool web_search"):
        Agent([web_search()], client=FakeClient())


def conversation(*turns):
    pairs = [(Message.from_prompt("Go"), Message(role="assistant", content=t)) for t in turns]
    return Transcript(messages=[message for pair in pairs for message in pair])


def test_a_call_answered_in_a_later_reply_is_listed_once():
    asked = HostedToolPart(kind="web_search", id="s1", arguments={"query": "tides"})
    answered = asked.model_copy(update={"sources": (Source(url="https://a.example"),)})
    other = HostedToolPart(kind="code_execution", arguments={"code": "pass"})
    transcript = conversation([asked, other], [answered, other], [answered])
    assert hosted_calls(transcript) == [answered, other, other, answered]


def test_sources_are_listed_once_and_citations_each_time():
    found = (Source(url="https://a.example"), Source(url="https://b.example", title="B"))
    first = Citation(url="https://a.example", title="A", quote="High tide is at six.")
    second = Citation(url="https://c.example", title="C")
    text = TextPart(text="At six.", citations=(first, second, first))
    transcript = conversation([HostedToolPart(kind="web_search", sources=found), text])
    assert citations(transcript) == [first, second, first]
    assert [(page.url[8], page.title) for page in sources(transcript)] == [
        ("a", "A"),
        ("b", "B"),
        ("c", "C"),
    ]
