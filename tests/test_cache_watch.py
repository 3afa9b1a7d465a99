import pytest
from scenes import add, reply

from agentloop import Agent, CacheWatch, ModelOptions, Transcript, hookimpl
from agentloop.errors import AuthError
from agentloop.provider import Usage
from agentloop.testing import FakeClient
from agentloop.transcript import Message


def answer(read, total=10_000, model="m"):
    usage = Usage(input_tokens=total, input_includes_cached=True, cache_read_tokens=read)
    return reply("Fine.", usage=usage).model_copy(update={"model": model})


def turn(transcript, response, watch, hooks=(), **arguments):
    """One turn on a new server."""
    transcript = Transcript.model_validate_json(transcript.model_dump_json())
    transcript.add_user_message("A secret.")
    agent = Agent(client=FakeClient(response), hooks=[*hooks, watch], **arguments)
    try:
        return agent.converse_result(transcript).transcript
    except AuthError as error:
        return error.transcript


def chat(*responses, watch, **arguments):
    """Ten turns that hit the cache, and then these with other arguments."""
    transcript = Transcript()
    for read in [0, *[9000] * 9]:
        transcript = turn(transcript, answer(read), watch)
    for response in (*responses, answer(9000)):
        transcript = turn(transcript, response, watch, **arguments)
    return transcript


class Edit:
    def __init__(self, place):
        self.place = place

    @hookimpl
    def prepare_request(self, request):
        messages = list(request.messages)
        messages[self.place] = Message.from_prompt("Another secret.")
        return request.model_copy(update={"messages": tuple(messages)})


@pytest.mark.parametrize(
    ("arguments", "changed"),
    [
        ({}, ()),
        ({"system": "A secret.", "tools": [add]}, ("tools", "system prompt")),
        ({"model_options": ModelOptions(reasoning_effort="high")}, ("options",)),
        ({"hooks": [Edit(0)]}, ("message 1",)),
        ({"hooks": [Edit(12)]}, ("messages 12 to 15",)),
    ],
)
@pytest.mark.parametrize("failures", [0, 1])
def test_a_miss_names_what_changed_since_the_last_answer(arguments, changed, failures):
    misses = []
    chat(*[AuthError("No.")] * failures, answer(100), watch=CacheWatch(misses.append), **arguments)
    (miss,) = misses
    assert (miss.call, miss.read_tokens, miss.expected_tokens) == (11, 100, 10_000)
    assert miss.changed == changed


@pytest.mark.parametrize("response", [answer(5000), answer(None), answer(0, total=2000)])
def test_a_hit_an_unreported_cache_and_a_short_request_are_no_misses(response):
    misses = []
    chat(response, watch=CacheWatch(misses.append), system="Other.")
    assert not misses


def test_a_miss_is_logged_without_content(caplog):
    transcript = chat(answer(0, model="other"), watch=CacheWatch(), system="A secret.")
    assert "read 0 of 10,000 tokens from the cache. Changed: model, system prompt." in caplog.text
    assert "secret" not in caplog.text + str(transcript.notes)


def test_a_failing_callback_does_not_end_the_run(caplog):
    assert len(chat(answer(0), watch=CacheWatch(lambda miss: 1 / 0)).messages) == 24
    assert "on_miss of CacheWatch failed" in caplog.text
