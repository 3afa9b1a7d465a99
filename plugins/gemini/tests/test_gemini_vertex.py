"""Addresses and credentials. The key is made up here, and names a token server on loopback."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from traceback import TracebackException
from urllib.parse import parse_qs

import pytest
from agentloop_gemini import gemini as build
from agentloop_gemini.testing import gemini_error, gemini_reply
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from google.auth import jwt

from agentloop import Settings, errors
from agentloop.provider import ModelRequest
from agentloop.testing import Reply, ScriptedServer
from agentloop.transcript import Message

PROJECT = {"GOOGLE_CLOUD_PROJECT": "shop"}
KEY = {"GEMINI_API_KEY": "fake-key"}
ON = {"GOOGLE_GENAI_USE_VERTEXAI": "True"}
DEVELOPER = "https://generativelanguage.googleapis.com/v1beta"
GLOBAL = "https://aiplatform.googleapis.com/v1beta1"
MODELS = "publishers/google/models"


@pytest.fixture(autouse=True)
def _stay_on_loopback(monkeypatch):
    resolve = socket.getaddrinfo

    def guarded(host, *arguments, **options):
        assert host in ("127.0.0.1", b"127.0.0.1")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("GOOGLE_CLOUD_QUOTA_PROJECT", "payer")


@pytest.fixture(scope="module")
def private_key():
    return rsa.generate_private_key(65537, 2048)


@pytest.fixture
def tokens():
    with ScriptedServer() as scripted:
        yield scripted


@pytest.fixture
def env(tokens, private_key, tmp_path, server):
    pem = private_key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {
        "type": "service_account",
        "project_id": "shop",
        "client_email": "agent@shop.example",
        "private_key": pem.decode(),
        "token_uri": tokens.url,
    }
    (path := tmp_path / "key.json").write_text(json.dumps(account))
    server.default = gemini_reply("Six.")
    return {**PROJECT, "GEMINI_API_KEY": "", "GOOGLE_APPLICATION_CREDENTIALS": str(path)}


def token(name, seconds=3600):
    return {"access_token": f"canary-{name}", "expires_in": seconds}


@pytest.mark.parametrize(
    ("env", "model", "url"),
    [
        (KEY, "models/m", f"{DEVELOPER}/models/m"),
        ({"GOOGLE_API_KEY": "fake-key"}, "tunedModels/m", f"{DEVELOPER}/tunedModels/m"),
        (KEY | PROJECT, "m", f"{DEVELOPER}/models/m"),
        (KEY | {"GEMINI_BASE_URL": f"{DEVELOPER}/openai/"}, "m", f"{DEVELOPER}/models/m"),
        (KEY | {"GEMINI_BASE_URL": "https://a.example/v1"}, "m", "https://a.example/v1/models/m"),
        (KEY | ON, "m", f"{GLOBAL}/{MODELS}/m"),
        (PROJECT, "google/m", f"{GLOBAL}/projects/shop/locations/global/{MODELS}/m"),
        (
            KEY | ON | PROJECT | {"GOOGLE_CLOUD_LOCATION": "eu"},
            "m",
            f"https://aiplatform.eu.rep.googleapis.com/v1beta1/projects/shop/locations/eu/{MODELS}/m",
        ),
        (
            ON,
            "projects/7/locations/us-east5/endpoints/8",
            "https://us-east5-aiplatform.googleapis.com/v1beta1/projects/7/locations/us-east5/endpoints/8",
        ),
    ],
)
def test_the_address(env, model, url):
    request = ModelRequest(messages=[Message.from_prompt("When?")])
    assert build(Settings(env, model=model)).encode(request).url == f"{url}:generateContent"


def test_a_base_url_keeps_its_query(gemini, server):
    server.add(gemini_reply("Six."))
    with gemini(model="m", env={"GEMINI_BASE_URL": f"{server.url}/g?t=1"}).stream(
        "When?"
    ) as stream:
        list(stream)
    assert server.requests[0].path == "/g/v1beta/models/m:streamGenerateContent?t=1&alt=sse"


@pytest.mark.parametrize(
    ("env", "named"),
    [
        ({}, "GEMINI_API_KEY"),
        (ON, "GOOGLE_CLOUD_PROJECT"),
        ({"GOOGLE_GENAI_USE_VERTEXAI": "maybe"}, "GOOGLE_GENAI_USE_VERTEXAI"),
        (PROJECT | {"GOOGLE_CLOUD_LOCATION": "a.example/"}, "GOOGLE_CLOUD_LOCATION"),
        (KEY | {"GEMINI_MODEL": "../files?"}, "no model's name"),
    ],
)
def test_a_bad_setting_is_named(env, named):
    with pytest.raises(errors.ConfigurationError, match=named):
        build(Settings(env))


def test_a_token_is_fetched_when_needed_and_again_when_it_expires(
    gemini, server, tokens, env, mode, private_key
):
    tokens.add(token("brief", seconds=1), token("lasting"))
    agent = gemini(env=env)
    assert not tokens.requests
    for _ in range(3):
        mode.run(agent)
    sent = [request.headers["authorization"] for request in server.requests]
    assert sent == ["Bearer canary-brief", "Bearer canary-lasting", "Bearer canary-lasting"]
    assert server.requests[0].headers["x-goog-user-project"] == "payer"
    public = private_key.public_key().public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    claims = jwt.decode(parse_qs(tokens.requests[0].body.decode())["assertion"][0], public)
    assert claims["scope"] == "https://www.googleapis.com/auth/cloud-platform"


def test_a_refused_token_is_renewed_once_for_all_runs(gemini, server, tokens, env):
    tokens.add(token("revoked"), token("new"))
    refusal, answer = Reply("Invalid credentials.", 401), server.default
    server.default = lambda sent: refusal if "revoked" in str(sent.headers) else answer(sent)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(gemini(env=env).run, ["When?"] * 4)) == ["Six."] * 4
    assert len(tokens.requests) == 2


def test_runs_at_once_share_one_token(gemini, tokens, env):
    tokens.default, agent = Reply(token("shared"), delay_seconds=0.05), gemini(env=env)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(agent.run, ["When?"] * 4)) == ["Six."] * 4
    assert len(tokens.requests) == 1


def test_the_default_credentials_are_found(gemini, server, tokens, env, monkeypatch):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", env.pop("GOOGLE_APPLICATION_CREDENTIALS"))
    tokens.add(token("default"))
    gemini(env=env).run("When?")
    assert server.requests[0].headers["authorization"] == "Bearer canary-default"


def test_a_token_server_that_drops_the_connection_is_tried_again(gemini, tokens, env, mode):
    tokens.add(Reply(raw=True, end="reset"), token("second"))
    assert mode.run(gemini(env=env)).text == "Six."


def test_no_token_reaches_an_error(gemini, server, tokens, env, mode):
    tokens.add(Reply({"error": "invalid_grant", "error_description": "canary-a"}, 400), token("b"))
    tokens.add(token("c"))
    server.add(*[gemini_error(401, "The token canary-b or canary-c has expired.")] * 2)
    agent = gemini(env=env)
    for words in ("invalid_grant", "has expired"):
        with pytest.raises(errors.AuthError, match=words) as caught:
            mode.run(agent)
        trace = TracebackException.from_exception(caught.value, capture_locals=True)
        assert "canary-" not in "".join(trace.format()).replace('"canary-', "")


def test_a_missing_key_file_is_named(gemini, env):
    env["GOOGLE_APPLICATION_CREDENTIALS"] += ".gone"
    with pytest.raises(errors.AuthError, match="GOOGLE_APPLICATION_CREDENTIALS"):
        gemini(env=env).run("When?")
