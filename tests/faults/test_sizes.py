"""Replies that are endless, inflate without bound, or nest too deeply."""

import gzip
import json
import tracemalloc
import zlib
from itertools import chain, repeat

import pytest

from agentloop import Transcript, errors
from agentloop.testing import Mode, Reply, altered, call
from agentloop.wire.http import _response

pytestmark = pytest.mark.lengthy

MIB = 2**20
SSE, GZIP = {"content-type": "text/event-stream"}, {"content-encoding": "gzip"}
BLOCK = b"x" * 2**16


def endless(start, block, headers):
    return lambda request: Reply(chunks=chain([start], repeat(block)), headers=headers)


def gzipped(reply):
    packer = zlib.compressobj(wbits=31)
    pieces = [packer.compress(p) + packer.flush(zlib.Z_SYNC_FLUSH) for p in reply.pieces()]
    reply = reply.in_pieces([*pieces, packer.flush()])
    return Reply(chunks=reply.chunks, headers=reply.headers | GZIP)


def refused_once(scene, mode, reply, reason):
    before = len(scene.server.requests)
    error = scene.failure(mode, reply)
    assert (type(error), len(scene.server.requests) - before) == (errors.ResponseInvalid, 1)
    assert reason in str(error)


def test_a_reply_over_the_limit_is_refused_and_not_asked_for_again(scene, mode, monkeypatch):
    monkeypatch.setattr(_response, "MAX_REPLY_BYTES", MIB)
    empty_blocks = b"\0\0\0\xff\xff" * 2**13
    for reply in (
        endless(b'{"a": "', BLOCK, {"content-type": "application/json"}),
        endless(b"data: ", BLOCK, SSE),
        endless(gzip.compress(b"")[:10], empty_blocks, GZIP),
        Reply(gzip.compress(b" " * (MIB + 1), 1), headers=GZIP),
    ):
        refused_once(scene, mode, reply, "larger than 1 MiB")


def test_one_endless_line_is_refused_at_100_mib(own):
    refused_once(own, Mode(False, True), endless(b"data: ", BLOCK, SSE), "larger than 100 MiB")


def test_a_compressed_stream_is_inflated_a_little_at_a_time(own):
    bomb = Reply(gzip.compress((b":" + BLOCK + b"\n") * 1700, 1), headers=SSE | GZIP)
    tracemalloc.start()
    try:
        refused_once(own, Mode(True, True), bomb, "larger than 100 MiB")
        assert tracemalloc.get_traced_memory()[1] < 20 * MIB
    finally:
        tracemalloc.stop()


def test_bytes_after_the_end_of_a_compressed_reply_are_refused(each_transport, mode):
    error = each_transport.failure(mode, endless(gzip.compress(b"{}"), BLOCK, GZIP))
    assert "after its end" in str(error)


def test_endless_headers_are_refused(each_transport, mode):
    def head(request):
        return Reply(chunks=chain([b"HTTP/1.1 200 OK\r\n"], repeat(b"a: %b\r\n" % BLOCK)), raw=True)

    assert each_transport.failure(mode, head).phase == "read"


def test_an_endless_error_body_still_gives_its_status(own, mode, monkeypatch):
    monkeypatch.setattr(_response, "MAX_REPLY_BYTES", MIB)
    error = own.failure(mode, Reply(chunks=repeat(BLOCK), status=401))
    assert type(error) is errors.AuthError


def test_a_compressed_reply_is_read_whole(scene, mode):
    texts = ["tea " * 100_000, "end"]
    scene.server.add(altered(scene.reply(*texts), gzipped))
    assert mode.run(scene.agent()).text == "".join(texts)


def test_a_reply_nested_too_deeply_is_refused_at_once(each_api, mode):
    for depth in (210, 100_000):
        nested = '{"a":' * depth + "1" + "}" * depth
        plain = Reply(nested, headers={"content-type": "application/json"})
        refused_once(each_api, mode, Reply.sse([nested]) if mode.streamed else plain, "200 deep")


def test_arguments_nested_just_within_the_limit_are_run_saved_and_sent_back(each_api, mode):
    def measure(tree: dict) -> int:
        """Say how deep a tree is."""
        return json.dumps(tree).count("{")

    tree = json.loads('{"a":' * 190 + "1" + "}" * 190)
    each_api.server.add(each_api.reply(call("measure", tree=tree)), each_api.reply("Deep."))
    transcript = mode.run(each_api.agent([measure])).transcript
    assert transcript.messages[2].tool_results[0].content == "190"
    assert Transcript.model_validate_json(transcript.model_dump_json()) == transcript


@pytest.mark.parametrize("encoding", ["gzip, gzip", "br", "zstd", "identity, gzip", "made-up"])
def test_a_stacked_or_unknown_encoding_is_refused_unread(each_transport, mode, encoding):
    body, headers = gzip.compress(gzip.compress(b"{}")), {"content-encoding": encoding}
    error = each_transport.failure(mode, Reply(body, headers=headers))
    assert (type(error), f"encoding is {encoding}" in str(error)) == (errors.ResponseInvalid, True)
    assert type(each_transport.failure(mode, Reply(body, 401, headers))) is errors.AuthError
