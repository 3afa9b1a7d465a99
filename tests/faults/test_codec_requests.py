"""A codec gives the whole request and the stream's framing. Credentials are added to each send."""

import asyncio
import json
import threading
from base64 import b64encode
from hashlib import sha256
from itertools import count

import httpx
import pytest
from agentloop_openai import ChatCodec, Quirks
from agentloop_openai.testing import chat_reply

from agentloop import Agent, Settings, errors
from agentloop.events import TextDelta
from agentloop.provider import ModelRequest, ToolSchema
from agentloop.retry import Retrying
from agentloop.testing import Received, Reply, ScriptedServer, altered
from agentloop.transcript import Message, TextPart
from agentloop.wire import Codec, Endpoint, Target, Timeouts, Transport, WireClient, join_url

ASK = ModelRequest(messages=(Message(role="user", content=(TextPart(text="Hello"),)),))


class Lines:
    def __init__(self):
        self.rest = b""

    def feed(self, chunk):
        *lines, self.rest = (self.rest + chunk).split(b"\n")
        return lines

    def finish(self):
        return [self.rest] if self.rest else []


class RoutedCodec(ChatCodec):
    """An API that has the model and the kind of call in its URL, and streams JSON Lines."""

    def target(self, request, settings, stream):
        return Target(f"/{self.model}:{'stream' if stream else 'ask'}", {"alt": "a b"}, stream)

    def framing(self, content_type, streamed):
        return Lines() if content_type == "application/jsonl" else None


def as_lines(reply):
    if reply.chunks is None:
        return reply
    body = b"\n".join(piece.removeprefix(b"data:").strip() for piece in reply.pieces())
    pieces = [body[start : start + 7] for start in range(0, len(body), 7)]
    return Reply(chunks=pieces, headers={"content-type": "application/jsonl"})


def client_of(server, credentials=None):
    endpoint = Endpoint("acme", f"{server.url}/v1?region=eu", credentials=credentials)
    return WireClient(RoutedCodec("small", Quirks()), endpoint, Settings())


def signer():
    def sign(request):
        what = signature(request.method, "/" + request.url.split("/", 3)[3], request.body)
        return {"X-Signature": what, "X-Ticket": f"Ticket sk-canary-{next(numbers)}"}

    numbers = count()
    return sign


def signature(method, path, body):
    return sha256(f"{method} {path}".encode() + body).hexdigest()


def test_the_codec_chooses_the_path_the_query_and_the_framing(server, mode):
    server.add(altered(chat_reply("Go", "od."), as_lines))
    with client_of(server) as client:
        assert mode.complete(client, ASK, events=(events := [])).text == "Good."
    kind = "stream" if mode.streamed else "ask"
    assert server.requests[0].path == f"/v1/small:{kind}?region=eu&alt=a+b"
    assert [e.text for e in events if isinstance(e, TextDelta)] == ["Go", "od."] * mode.streamed


@pytest.mark.parametrize(
    ("base", "path", "joined"),
    [
        ("https://a/v1/", "/chat", "https://a/v1/chat"),
        ("https://a/v1", "chat", "https://a/v1/chat"),
        ("https://a/v1/chat/?v=1#top", "/chat", "https://a/v1/chat?v=1"),
        ("https://a/v1/webchat", "chat", "https://a/v1/webchat/chat"),
        ("https://chat", "/chat", "https://chat/chat"),
        ("https://a/m?sig=a%2Fb+c&x", ":ask?alt=sse", "https://a/m:ask?sig=a%2Fb+c&x&alt=sse"),
        ("https://a/?alt=json&t=1&t=2", "/m?alt=sse", "https://a/m?t=1&t=2&alt=sse"),
        ("https://a/v1/?v=1", "?alt=sse", "https://a/v1/?v=1&alt=sse"),
    ],
)
def test_joining_urls_keeps_both_queries(base, path, joined):
    assert join_url(base, path) == joined


def test_each_attempt_and_redirect_gets_credentials_of_its_own(server, mode):
    moved = [Reply("", status, {"location": f"/{status}"}) for status in (307, 303)]
    server.add(Reply("", 500), *moved, altered(chat_reply("Hi"), as_lines))
    with Retrying(client_of(server, signer()), first_wait_seconds=0.001) as client:
        assert mode.complete(client, ASK).text == "Hi"
    assert [sent.headers["x-ticket"][-1] for sent in server.requests] == list("0123")
    for sent in server.requests:
        assert sent.headers["x-signature"] == signature(sent.method, sent.path, sent.body)


def test_credentials_are_scrubbed_and_never_reach_another_origin(server, mode):
    def echo(sent):
        return Reply(f"You sent {[each.headers['x-ticket'] for each in server.requests]}", 403)

    with ScriptedServer() as other, client_of(server, signer()) as client:
        server.add(Reply("", 307, {"location": "/on"}), echo)
        with pytest.raises(errors.ProviderError, match=r"sent \['Ticket \*\*\*', 'Ticket \*\*\*'"):
            mode.complete(client, ASK)
        server.add(Reply("", 307, {"location": other.url}))
        with pytest.raises(errors.ProviderError, match="another origin"):
            mode.complete(client, ASK)
    assert not other.connections


@pytest.mark.parametrize(
    ("credentials", "kind"),
    [
        (lambda request: int("sk-canary"), errors.AuthError),
        (lambda request: {"x-ticket": "sk-canary\r\nx-more: 1"}, errors.ConfigurationError),
        (lambda request: "sk-canary", errors.ConfigurationError),
    ],
)
def test_credentials_that_fail_send_and_show_nothing(server, mode, credentials, kind):
    with client_of(server, credentials) as client, pytest.raises(kind) as caught:
        mode.complete(client, ASK)
    assert ("sk-canary" in str(caught.value), server.connections) == (False, 0)


def test_credentials_that_never_come_are_blamed_and_nothing_counts_as_sent(server, mode):
    over = threading.Event()

    def credentials(request):
        over.wait(30)
        return {}

    with client_of(server, credentials) as client:
        with pytest.raises(errors.AgentLoopError) as caught:
            mode.run(Agent(client=client, deadline_seconds=0.05))
        over.set()
    # On a busy machine the deadline may pass before the attempt begins.
    for attempt in caught.value.summary.failed_attempts:
        assert (attempt.phase, attempt.request_sent) == ("connect", False)
    assert (caught.value.summary.status, server.requests) == ("deadline_exceeded", [])


@pytest.mark.parametrize(
    ("message", "status", "kind"),
    [
        ("The prompt is too long.", 400, errors.ContextLengthExceeded),
        ("No.", 413, errors.ContextLengthExceeded),
        ("No.", 400, errors.BadRequestError),
        ("The input token count exceeds this minute's quota.", 429, errors.RateLimited),
    ],
)
def test_any_codec_knows_the_usual_words_for_an_overflow(message, status, kind):
    assert type(Codec.error(ChatCodec("small", Quirks()), {"message": message}, status)) is kind


class NestedCodec(ChatCodec):
    history_field, tools_field = "input.turns", "input.kit.functions"

    def encode_settings(self, request, stream):
        return {"input": {"system": "Be brief."}}

    def encode_tools(self, request):
        return [{"name": tool.name} for tool in request.tools]


def nested_body(**changes):
    client = WireClient(NestedCodec("small", Quirks()), Endpoint("acme", "http://a"), Settings())
    return json.loads(client.encode(ASK.model_copy(update=changes)).body)


def test_the_history_and_the_tools_may_have_any_name_and_depth():
    plain = {"system": "Be brief.", "turns": [{"role": "user", "content": "Hello"}]}
    assert nested_body() == {"input": plain}
    tools, extra = (ToolSchema(name="add", parameters={}),), {"input": {"kit": {"mode": "any"}}}
    kit = {"mode": "any", "functions": [{"name": "add"}]}
    assert nested_body(tools=tools, extra_body=extra) == {"input": {**plain, "kit": kit}}


@pytest.mark.parametrize("inner", [{"turns": []}, {"kit": {"functions": None}}])
def test_extra_body_cannot_replace_the_history_or_the_tools(inner):
    with pytest.raises(errors.ConfigurationError, match="extra_body cannot set input"):
        nested_body(extra_body={"input": inner})


def test_encode_and_decode_match_a_real_call_and_send_nothing(server):
    with client_of(server, signer()) as client:
        encoded = client.encode(ASK)
        assert not server.connections
        server.add(chat_reply("Hi"))
        answer, (sent,) = client.complete(ASK), server.requests
        assert (encoded.url, encoded.body) == (server.url + sent.path, sent.body)
        assert "x-ticket" not in encoded.headers
        assert json.loads(client.encode(ASK, stream=True).body)["stream"]
        assert client.decode(chat_reply("Hi")(sent).body, ASK) == answer
        with pytest.raises(errors.ResponseInvalid):
            client.decode({"choices": 7}, ASK)


def test_a_transport_of_ones_own_sends_in_place_of_the_network(mode):
    class InProcess(Transport):
        is_async = False

        async def send(self, request, timeouts, on_progress):
            assert isinstance(timeouts, Timeouts)
            reply = chat_reply("Hi")(Received(request.method, "/", request.headers, request.body))
            content = b"".join(reply.pieces())
            sent = httpx.Request(request.method, request.url)
            return httpx.Response(200, headers=reply.headers, content=content, request=sent)

    endpoint = Endpoint("acme", "http://127.0.0.1:1/chat")
    with WireClient(ChatCodec("small", Quirks()), endpoint, Settings(), InProcess()) as client:
        assert mode.complete(client, ASK).text == "Hi"


@pytest.mark.parametrize(
    "value",
    [
        'Token token="sk-canary", realm="api"',
        "session=sk-canary; theme=dark",
        "sig=sk%2Dcanary&v=1",
        "Key id:sk-canary",
        "Basic " + b64encode(b"ada:sk-canary").decode(),
    ],
)
@pytest.mark.parametrize("is_fixed", [False, True])
def test_a_secret_inside_a_header_is_scrubbed(server, value, is_fixed):
    server.add(Reply({"message": "Expired: sk-canary"}, 401))
    given = {"headers": {"cookie": value}} if is_fixed else {"credentials": lambda _: {"a": value}}
    endpoint = Endpoint("acme", server.url, **given)
    client = WireClient(ChatCodec("small", Quirks()), endpoint, Settings())
    with client, pytest.raises(errors.AuthError, match=r"Expired: \*\*\*"):
        client.complete(ASK)


class Cached:
    """An async source that keeps each token until it is refused."""

    def __init__(self, *tokens):
        self.tokens = list(tokens)

    async def __call__(self, request):
        await asyncio.sleep(0)
        return {"authorization": self.tokens[0]}

    async def renew(self, refused):
        self.tokens.remove(refused["authorization"])


def test_credentials_may_be_async_and_are_renewed_after_a_401(server, mode):
    server.add(Reply("", 401), altered(chat_reply("Hi"), as_lines))
    with client_of(server, Cached("old", "new")) as client:
        assert mode.complete(client, ASK).text == "Hi"
    assert [sent.headers["authorization"] for sent in server.requests] == ["old", "new"]


@pytest.mark.parametrize(("tokens", "sent"), [("abc", "ab"), ("aa", "a"), ("a", "a")])
def test_a_401_stands_when_renewing_does_not_help(server, mode, tokens, sent):
    server.default = Reply("", 401)
    with client_of(server, Cached(*tokens)) as client, pytest.raises(errors.AuthError) as caught:
        mode.complete(client, ASK)
    assert [each.headers["authorization"] for each in server.requests] == list(sent)
    assert (caught.value.request_sent, caught.value.status_code) == (True, 401)
