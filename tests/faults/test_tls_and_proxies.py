"""Certificates and proxies, from the usual variables or on a user's httpx client."""

import base64
import gc
import socket
import socketserver
import ssl
import threading
import time
from contextlib import suppress
from urllib.parse import urlsplit

import pytest
import trustme

from agentloop import errors
from agentloop.testing import ScriptedServer
from agentloop.wire.http import _pool
from agentloop.wire.http._network import Network, parse_url

pytestmark = pytest.mark.lengthy

LOGIN = "ann:p%40ss-word"


class Authority:
    def __init__(self, folder):
        self.ca, self.file = trustme.CA(), folder / "ca.pem"
        self.ca.cert_pem.write_to_path(self.file)

    def server(self, scene, name="127.0.0.1"):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.ca.issue_cert(name).configure_cert(context)
        return ScriptedServer(default=scene.reply("Hi"), tls=context)

    def trusted(self, **env):
        """Arguments for an agent, which serve our transport and httpx alike."""
        options = {"verify": ssl.create_default_context(cafile=self.file)}
        options["proxy"] = env.get("ALL_PROXY")
        return {"env": {"SSL_CERT_FILE": str(self.file), **env}, "httpx_options": options}


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("ca"))


class Relay(socketserver.StreamRequestHandler):
    """A proxy for one request, or one tunnel, to a port of 127.0.0.1."""

    def handle(self):
        lines = list(iter(lambda: self.rfile.readline().strip(), b""))
        method, target, _ = lines[0].decode().split()
        self.server.seen.append((method, b"\n".join(lines).decode()))
        login = [line for line in lines if line.lower().startswith(b"proxy-authorization")]
        if not (login and login[0].endswith(base64.b64encode(b"ann:p@ss-word"))):
            self.wfile.write(b"HTTP/1.1 407 Login\r\ncontent-length: 0\r\n\r\n")
            return
        port = urlsplit(target if "//" in target else f"//{target}").port
        with socket.create_connection(("127.0.0.1", port)) as upstream:
            if method == "CONNECT":
                self.wfile.write(b"HTTP/1.1 200 Open\r\n\r\n")
            else:
                upstream.sendall(b"\r\n".join([*(x for x in lines if x not in login), b"", b""]))
            back = threading.Thread(target=pour, args=(upstream.recv, self.connection))
            back.start()
            pour(self.rfile.read1, upstream)
            back.join()


def pour(read, sink):
    with suppress(OSError):
        while data := read(2**16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def proxy():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        relay.daemon_threads, relay.seen = True, []
        relay.address = f"127.0.0.1:{relay.server_address[1]}"
        threading.Thread(target=relay.serve_forever, args=(0.005,), daemon=True).start()
        yield relay
        relay.shutdown()


@pytest.fixture
def refusing_address():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


def outcome(error):
    return error.phase, error.request_sent, len(error.attempt_log)


def test_a_trusted_certificate_is_accepted(scene, mode, authority):
    with authority.server(scene) as secure:
        assert mode.run(scene.agent(url=secure.url, **authority.trusted())).text == "Hi"


def test_an_untrusted_or_misnamed_certificate_is_refused_at_once(each_transport, mode, authority):
    for name, arguments in (("127.0.0.1", {}), ("other.invalid", authority.trusted())):
        with authority.server(each_transport, name) as secure:
            error = each_transport.failure(mode, url=secure.url, **arguments)
        assert (outcome(error), secure.requests) == (("tls", False, 1), [])
        assert "CERTIFICATE_VERIFY_FAILED" in str(error)


def test_a_certificate_file_counts_as_windows_saves_it(own, authority, tmp_path, monkeypatch):
    saved = tmp_path / "my ca.pem"
    saved.write_text(authority.file.read_text(), encoding="utf-8-sig", newline="\r\n")
    monkeypatch.setenv("SSL_CERT_FILE", f'"{saved}" ')
    with authority.server(own) as secure:
        assert own.agent(url=secure.url).run("Hello") == "Hi"


def test_a_certificate_file_that_cannot_be_used_is_named(own, authority, tmp_path):
    (tmp_path / "junk.pem").write_text("junk")
    with authority.server(own) as secure:
        for name in ("missing.pem", "junk.pem"):
            agent = own.agent(url=secure.url, env={"SSL_CERT_FILE": str(tmp_path / name)})
            with pytest.raises(errors.ConfigurationError, match=f"SSL_CERT_FILE.*{name}"):
                agent.run("Hello")


def test_a_refused_connection_is_retried_and_counts_as_not_sent(
    each_transport, mode, refusing_address
):
    error = each_transport.failure(mode, url=f"http://{refusing_address}")
    assert outcome(error) == ("connect", False, 3)


def test_plain_http_is_forwarded_by_a_proxy_with_a_login(each_transport, mode, authority, proxy):
    each_transport.server.add(each_transport.reply("Hi"))
    arguments = authority.trusted(ALL_PROXY=f"http://{LOGIN}@{proxy.address}")
    assert mode.run(each_transport.agent(**arguments)).text == "Hi"
    assert proxy.seen[0][1].startswith(f"POST {each_transport.server.url}/")


def test_https_is_tunnelled_and_each_side_sees_only_its_own_secret(
    each_transport, mode, authority, proxy
):
    arguments = authority.trusted(ALL_PROXY=f"http://{LOGIN}@{proxy.address}")
    with authority.server(each_transport) as secure:
        assert mode.run(each_transport.agent(url=secure.url, **arguments)).text == "Hi"
    ((method, head),) = proxy.seen
    assert (method, each_transport.key in head) == ("CONNECT", False)
    assert "proxy-authorization" not in secure.requests[0].headers


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_wrong_proxy_login_is_the_proxys_failure(each_transport, mode, authority, proxy, scheme):
    url = each_transport.server.url.replace("http", scheme)
    arguments = authority.trusted(ALL_PROXY=f"http://ann:wrong-word@{proxy.address}")
    error = each_transport.failure(mode, url=url, **arguments)
    assert outcome(error)[:2] == ("proxy", False)
    assert ("407" in str(error), "wrong-word" in str(error)) == (True, False)


def test_a_proxy_may_itself_speak_https(own, mode, authority):
    with authority.server(own) as secure:
        proxy = secure.url.replace("//", f"//{LOGIN}@")
        assert mode.run(own.agent(**authority.trusted(HTTP_PROXY=proxy))).text == "Hi"
    [seen] = secure.requests
    assert seen.path.startswith(own.server.url)
    assert base64.b64decode(seen.headers["proxy-authorization"][6:]) == b"ann:p@ss-word"


def test_a_proxy_that_is_down_is_named(own, mode, refusing_address):
    error = own.failure(mode, env={"http_proxy": refusing_address})
    assert (outcome(error), refusing_address in str(error)) == (("proxy", False, 3), True)


def test_no_proxy_with_an_ipv6_range_bypasses_the_proxy(own, mode, proxy, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", proxy.address)
    monkeypatch.setenv("no_proxy", "fd00::/8, ::1/128,127.0.0.0/8")
    own.server.add(own.reply("Hi"))
    assert (mode.run(own.agent()).text, proxy.seen) == ("Hi", [])


@pytest.mark.parametrize(
    ("url", "rules", "direct"),
    [
        ("https://api.example.invalid", "example.invalid", True),
        ("https://api.example.invalid", "other.invalid, *.EXAMPLE.invalid", True),
        ("https://api.example.invalid", "other.invalid .example.invalid", True),
        ("https://api.example.invalid", "other.invalid;api.example.invalid:443", True),
        ("https://api.example.invalid", "api.example.invalid:8443", False),
        ("https://api.example.invalid", "ample.invalid,", False),
        ("https://api.example.invalid", "*", True),
        ("https://api.example.invalid.", "", False),
        ("https://[fd00::7]", "fd00::/8", True),
        ("https://[fd00::7]:8443", "[fd00::7]:8443", True),
        ("https://10.1.2.3", "10.1.*", True),
        ("https://10.1.2.3", "2.3,fd00::/8,/", False),
    ],
)
def test_no_proxy_is_read_as_people_write_it(url, rules, direct):
    route = Network(parse_url(url), {"HTTPS_PROXY": "proxy.invalid:3128", "NO_PROXY": rules})
    assert (route.proxy is None) == direct


@pytest.mark.parametrize(
    "value",
    [
        "socks5://ann:hush@proxy.invalid",
        "http://proxy.invalid:99999",
        "http://ann:hush#1@proxy.invalid",
        "http://hush:123/4@proxy.invalid",
    ],
)
def test_a_proxy_that_cannot_be_used_is_refused_without_showing_its_login(value):
    with pytest.raises(errors.ConfigurationError, match="ALL_PROXY") as caught:
        Network(parse_url("http://api.example.invalid"), {"ALL_PROXY": value})
    assert "hush" not in str(caught.value)


@pytest.mark.skipif(not hasattr(socket, "TCP_KEEPIDLE"), reason="this system has another name")
@pytest.mark.parametrize("proxied", [False, True], ids=["direct", "proxied"])
@pytest.mark.parametrize("secure", [False, True], ids=["http", "https"])
def test_connections_send_keepalive_probes(own, mode, authority, proxy, secure, proxied):
    def probe(request):
        sockets = [
            each for each in gc.get_objects() if type(each) in (socket.socket, ssl.SSLSocket)
        ]
        for held in sockets:
            with suppress(OSError):  # closed, or not connected
                if held.getpeername() == ("127.0.0.1", int(first_hop.rpartition(":")[2])):
                    enabled = held.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
                    seen.append((enabled, held.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE)))
        return own.reply("Hi")(request)

    seen, env = [], {"ALL_PROXY": f"http://{LOGIN}@{proxy.address}"} if proxied else {}
    with authority.server(own) if secure else ScriptedServer() as server:
        server.add(probe)
        first_hop = proxy.address if proxied else urlsplit(server.url).netloc
        mode.run(own.agent(url=server.url, **authority.trusted(**env)))
    assert seen == [(1, 30)]


def test_a_handshake_may_take_longer_than_one_address_gets(own, mode, authority, monkeypatch):
    monkeypatch.setattr(_pool, "CONNECT_SECONDS_PER_ADDRESS", 0.1)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.ca.issue_cert("127.0.0.1").configure_cert(tls)
    tls.sni_callback = lambda *details: time.sleep(0.25)
    with ScriptedServer(own.reply("Hi"), tls=tls) as slow:
        assert mode.run(own.agent(url=slow.url, **authority.trusted())).text == "Hi"
