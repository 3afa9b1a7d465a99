"""Redirects are followed within the provider's origin, and never start work twice."""

import pytest

from agentloop.testing import Reply, ScriptedServer


def to(location, status=303):
    return Reply("Moved.", status, {"location": location})


def seen(server):
    return [f"{each.method} {each.path.partition('?')[2]}".strip() for each in server.requests]


def test_a_303_is_continued_and_a_retry_does_not_post_again(scene, mode):
    lost = Reply(raw=True, end="reset")
    scene.server.add(to("?job=1"), to("?job=2"), lost, Reply("", 503), scene.reply("Done."))
    assert mode.run(scene.agent()).text == "Done."
    posted, *polled = seen(scene.server)
    assert (posted.split()[0], polled) == ("POST", ["GET job=1", *["GET job=2"] * 3])
    assert not any(each.body for each in scene.server.requests[1:])
    assert all(scene.key in str(each.headers) for each in scene.server.requests)


def test_work_that_failed_behind_a_303_is_posted_again(each_transport, mode):
    each_transport.server.add(to("?job=1"), Reply("", 500), each_transport.reply("Done."))
    assert mode.run(each_transport.agent()).text == "Done."
    assert seen(each_transport.server) == ["POST", "GET job=1", "POST"]


def test_a_307_posts_the_same_body_to_the_new_place(each_transport, mode):
    server = each_transport.server
    server.add(to(f"{server.url}/v2?moved", 307), each_transport.reply("Done."))
    assert mode.run(each_transport.agent()).text == "Done."
    assert seen(server) == ["POST", "POST moved"]
    assert server.requests[0].body == server.requests[1].body


def test_another_origin_gets_nothing(each_transport, mode):
    options = {"httpx_options": {"follow_redirects": True}}
    with ScriptedServer() as other:
        for status in (301, 302, 303, 307, 308):
            for location in (other.url, other.url.removeprefix("http:")):
                error = each_transport.failure(mode, to(location, status), **options)
                assert (error.phase, error.request_sent) == ("redirect", True)
                assert (len(error.attempt_log), other.url in str(error)) == (1, True)
    assert not other.connections


@pytest.mark.parametrize("reply", [Reply("", 302), to("http://[bad"), to("http://127.0.0.1:x")])
def test_a_redirect_to_nowhere_is_a_typed_error(own, mode, reply):
    assert own.failure(mode, reply).phase == "redirect"


@pytest.mark.parametrize(("status", "posts"), [(303, 1), (307, 10)])
def test_a_redirect_loop_ends(own, mode, status, posts):
    assert own.failure(mode, to("?again", status)).phase == "redirect"
    assert sum(each.method == "POST" for each in own.server.requests) == posts
