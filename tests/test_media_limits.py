"""The kit's handling of media, seen through one codec whose rules each test replaces."""

import base64
import struct

import pytest
from agentloop_anthropic.messages import MessagesCodec
from agentloop_anthropic.testing import messages_reply

from agentloop import Agent, Settings
from agentloop.errors import BadRequestError, ConfigurationError
from agentloop.provider import ModelRequest
from agentloop.testing import Reply
from agentloop.transcript import (
    AudioPart,
    DocumentPart,
    ImagePart,
    Message,
    ToolCallPart,
    ToolResultPart,
)
from agentloop.wire import Endpoint, WireClient
from agentloop.wire.media import COMMON_IMAGES, PDF, TEXT_ONLY, MediaRules

USUAL = MediaRules(COMMON_IMAGES, PDF)
PAPER = DocumentPart.from_bytes(b"%PDF-1.7 paper", "application/pdf")


def png(width=10, height=10, padding=0, declared="image/png"):
    header = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II5B", width, height, 8, 2, 0, 0, 0)
    return ImagePart.from_bytes(header + bytes(4 + padding), declared)


@pytest.fixture
def client(server):
    codec = MessagesCodec("claude-sonnet-5-6")
    codec.media = USUAL
    client = WireClient(codec, Endpoint("anthropic", server.url), Settings.from_env({}))
    yield client
    client.close()


def after(*media):
    """A request in which a tool has given each of these, in a turn of its own."""
    messages = [Message.from_prompt("Look.")]
    for n, part in enumerate(media):
        call = ToolCallPart(id=f"c{n}", tool_name="look")
        result = ToolResultPart(call_id=call.id, tool_name="look", content="Seen.", media=[part])
        messages += [Message(role="assistant", content=[call])]
        messages += [Message(role="user", content=[result])]
    return ModelRequest(messages=messages)


def contents(received):
    blocks = [block for message in received.json["messages"] for block in message["content"]]
    return [block["content"] for block in blocks if block["type"] == "tool_result"]


def shown(received):
    return [n for n, content in enumerate(contents(received)) if isinstance(content, list)]


def refusing(rule, words, status=400):
    error = {"type": "error", "error": {"type": "invalid_request_error", "message": words}}
    return lambda got: Reply(error, status) if rule(got) else messages_reply("Done.")(got)


@pytest.mark.parametrize(
    ("given", "real"),
    [
        (png(declared="image/jpeg"), png()),
        (png(declared="IMAGE/PNG; charset=binary"), png()),
        (DocumentPart(data=png().data, media_type="application/octet-stream"), png()),
        (ImagePart(data=PAPER.data, media_type="image/png"), PAPER),
        (ImagePart(url=png(declared="image/gif").as_url()), png()),
        (ImagePart(data=png().as_url(), media_type="image/png"), png()),
        (
            ImagePart(data=f"{png(1, 1, 1).data.rstrip('=')}\n", media_type="image/png"),
            png(1, 1, 1),
        ),
    ],
)
def test_media_is_sent_as_what_it_is(server, client, given, real):
    server.default = messages_reply("Done.")
    client.complete(after(given))
    client.complete(ModelRequest(messages=[Message.from_prompt([given])]))
    source = {"type": "base64", "media_type": real.media_type, "data": real.data}
    assert contents(server.requests[0])[0][1] == {"type": real.type, "source": source}
    assert server.requests[1].json["messages"][0]["content"][0]["source"] == source


@pytest.mark.parametrize(
    ("rules", "part", "reason"),
    [
        (TEXT_ONLY, png(), "takes no images"),
        (TEXT_ONLY, PAPER, "takes no documents"),
        (USUAL, ImagePart.from_bytes(b"BM" + bytes(60), "image/png"), "it is image/bmp"),
        (USUAL, ImagePart.from_bytes(b"<svg/>", "image/svg+xml"), "it is image/svg"),
        (USUAL, ImagePart(data="", media_type="image/png"), "empty"),
        (USUAL, ImagePart(data="no base64!", media_type="image/png"), "not base64"),
        (USUAL, ImagePart(url="file:///tmp/a.png"), "cannot fetch"),
        (MediaRules(image_urls=False), ImagePart(url="https://example.com/a"), "cannot fetch"),
        (MediaRules(max_side_pixels=8000), png(10, 9000), "10 by 9000 pixels"),
        (MediaRules(max_image_bytes=500), png(padding=500), "limit is 500"),
    ],
)
def test_what_cannot_be_sent_is_a_note_from_a_tool_and_an_error_from_a_user(
    server, client, rules, part, reason
):
    client.codec.media, server.default = rules, messages_reply("Done.")
    client.complete(after(part))
    with pytest.raises(ConfigurationError, match=f"in message 1 cannot be sent.*{reason}"):
        client.complete(ModelRequest(messages=[Message.from_prompt([part])]))
    [[note]] = map(contents, server.requests)
    assert note.startswith(f"Seen.\n[The {part.type} ")
    assert reason in note


@pytest.mark.parametrize(
    "rules",
    [
        MediaRules(max_files=8),
        MediaRules(many_images=(8, 2000)),
        MediaRules(max_request_bytes=120_000),
    ],
)
def test_old_media_goes_in_batches_and_the_same_in_any_process(server, client, mode, rules):
    def look() -> ImagePart:
        """Look."""
        return png(2560, 1440 + len(server.requests), padding=10_000)

    client.codec.media = rules
    server.add(*[messages_reply(ToolCallPart(id=f"c{n}", tool_name="look")) for n in range(14)])
    server.default = messages_reply("Done.")
    messages = mode.run(Agent([look], client=client)).transcript.messages
    assert [shown(server.requests[n])[0] for n in (8, 9, 13, 14)] == [0, 5, 5, 10]
    assert all(shown(got)[-1] == n for n, got in enumerate(server.requests[1:]))
    assert all(result.media for message in messages for result in message.tool_results)
    client.complete(ModelRequest(messages=messages[:-1]))
    assert contents(server.requests[-1]) == contents(server.requests[-2])


def test_one_old_large_image_does_not_cost_the_small_ones(server, client):
    client.codec.media, server.default = MediaRules(many_images=(3, 2000)), messages_reply("Done.")
    client.complete(after(png(), png(3000), png(), png()))
    assert shown(server.requests[0]) == [0, 2, 3]


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("messages[3]: unknown variant `image_url`, expected `text` at line 1", 400),
        ("No endpoints found that support image input", 404),
        ("tiny-7b is not a multimodal model", 400),
        ("Invalid content type. image_url is only supported by certain models.", 400),
        ("This model does not support images.", 400),
    ],
)
def test_a_text_only_model_is_learned_once(server, client, mode, words, status):
    server.default = refusing(shown, words, status)
    assert mode.complete(client, after(png(1))).attempts == 2
    assert mode.complete(client, after(png(2), png(3))).attempts == 1


@pytest.mark.parametrize(
    ("words", "status", "rule"),
    [
        ("At most 4 image(s) may be provided in one prompt.", 400, lambda r: len(shown(r)) > 4),
        ("too many images and documents: 6 + 0 > 4", 400, lambda r: len(shown(r)) > 4),
        ("Request Entity Too Large", 413, lambda r: len(r.body) > 60_000),
    ],
)
def test_a_limit_is_learned_once_and_the_newest_image_stays(server, client, words, status, rule):
    server.default = refusing(rule, words, status)
    images = [png(n + 1, padding=10_000) for n in range(12)]
    assert client.complete(after(*images[:6])).attempts == 2
    assert client.complete(after(*images)).attempts == 1
    assert shown(server.requests[-1])[-1] == 11


@pytest.mark.parametrize("words", ["Could not process image", "Param Incorrect"])
@pytest.mark.parametrize(("place", "kept"), [(0, [1, 2]), (1, [0, 2])])
def test_one_refused_file_does_not_cost_the_others(server, client, words, place, kept):
    images = [png(1), png(2), png(3)]
    server.default = refusing(lambda got: images[place].data.encode() in got.body, words)
    client.complete(after(*images[:2]))
    assert client.complete(after(*images)).attempts == 1
    assert shown(server.requests[-1]) == kept


def test_a_refused_document_does_not_cost_an_image(server, client):
    server.default = refusing(lambda got: base64.b64encode(b"%PDF-1") in got.body, "Bad PDF")
    client.complete(after(PAPER, png()))
    assert shown(server.requests[-1]) == [1]


def test_a_refusal_that_has_another_cause_teaches_nothing(server, client):
    server.default = refusing(lambda got: True, "This model does not support images.")
    with pytest.raises(BadRequestError):
        client.complete(after(png()))
    server.default = messages_reply("Done.")
    client.complete(after(png()))
    assert [shown(got) for got in server.requests] == [[0], [], [0]]


def test_a_users_image_is_not_dropped_to_get_past_a_refusal(server, client):
    server.default = refusing(lambda got: True, "This model does not support images.")
    with pytest.raises(BadRequestError, match="does not support images"):
        client.complete(ModelRequest(messages=[Message.from_prompt([png()])]))
    assert len(server.requests) == 1


WAV, MP4 = b"RIFF\x24\0\0\0WAVEfmt ", b"\0\0\0\x10ftypmp42\0\0\0\0"


@pytest.mark.parametrize(
    ("given", "named"),
    [
        (DocumentPart.from_bytes(WAV, "application/octet-stream"), "audio"),
        (ImagePart.from_bytes(MP4, "image/png"), "video"),
        (AudioPart.from_bytes(MP4, "audio/x-m4a"), "audio"),
    ],
)
def test_audio_and_video_are_known_by_their_bytes(client, given, named):
    with pytest.raises(ConfigurationError, match=f"the model takes no {named}"):
        client.encode(ModelRequest(messages=[Message.from_prompt([given])]))
    assert f"The {named} is not shown" in client.encode(after(given)).body.decode()
