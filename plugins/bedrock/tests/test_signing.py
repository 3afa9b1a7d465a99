"""Credentials and regions. The server verifies each signature with the standard library alone."""

import hmac
import json
import re
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from typing import ClassVar
from urllib.parse import quote

import pytest
from agentloop_bedrock import bedrock
from agentloop_bedrock.testing import converse_reply

from agentloop import Settings, errors
from agentloop.provider import ModelRequest
from agentloop.testing import Reply, conformance
from agentloop.transcript import Message

ASK = ModelRequest(messages=[Message.from_prompt("Hello")])
NO_KEY = {"BEDROCK_API_KEY": "", "AWS_REGION": "eu-west-1", "AWS_EC2_METADATA_DISABLED": "true"}
KEYS = {**NO_KEY, "AWS_ACCESS_KEY_ID": "AKIDFAKE", "AWS_SECRET_ACCESS_KEY": "secret-of-AKIDFAKE"}
PROFILE_ARN = "arn:aws:bedrock:us-west-2:123456789012:application-inference-profile/a1b2c3d4e5f6"
AUTHORIZATION = r"AWS4-HMAC-SHA256 Credential=(\w+)/(\S+), SignedHeaders=(\S+), Signature=(\w+)"


def verified(request):
    """The key's id and the region, of a request whose signature holds."""
    key_id, scope, names, given = re.fullmatch(
        AUTHORIZATION, request.headers["authorization"]
    ).groups()
    signed, moment = names.split(";"), request.headers["x-amz-date"]
    assert {"host", *(name for name in request.headers if name.startswith("x-amz"))} <= set(signed)
    assert abs(datetime.now(UTC) - datetime.fromisoformat(moment)).total_seconds() < 300
    path, _, query = request.path.partition("?")
    headers = "".join(f"{name}:{request.headers[name]}\n" for name in sorted(signed))
    query = "&".join(sorted(query.split("&")))
    lines = [request.method, quote(path), query, headers, names, sha256(request.body).hexdigest()]
    text = (
        f"AWS4-HMAC-SHA256\n{moment}\n{scope}\n{sha256(chr(10).join(lines).encode()).hexdigest()}"
    )
    day, region, *rest = scope.split("/")
    assert (day, rest) == (moment[:8], ["bedrock", "aws4_request"])
    key = f"AWS4secret-of-{key_id}".encode()
    for step in (day, region, *rest, text):
        key = hmac.digest(key, step.encode(), "sha256")
    assert key.hex() == given
    return key_id, region


@pytest.mark.parametrize(
    ("model", "region"), [("us.amazon.nova-pro-v1:0", "eu-west-1"), (PROFILE_ARN, "us-west-2")]
)
def test_each_attempt_is_signed(on_bedrock, server, mode, model, region):
    server.add(Reply({"message": "Busy."}, 503), converse_reply("Hi"))
    env = {
        **KEYS,
        "AWS_SESSION_TOKEN": "fake/token+=",
        "BEDROCK_BASE_URL": f"{server.url}/a?z=1&b=2",
    }
    agent = on_bedrock(model=model, env=env, extra_headers={"X-Amzn-Bedrock-Trace": "ENABLED"})
    assert mode.run(agent, "Caf\u00e9?").text == "Hi"
    assert [*map(verified, server.requests)] == [("AKIDFAKE", region)] * 2
    assert server.requests[1].headers["x-amz-security-token"] == "fake/token+="


def test_a_profile_gives_the_keys_and_the_region(on_bedrock, server, tmp_path):
    config = tmp_path / "config"
    keys = "aws_access_key_id = WORK\naws_secret_access_key = secret-of-WORK"
    config.write_text(f"[profile work]\nregion = ap-south-1\n{keys}\n")
    server.add(converse_reply("Hi"))
    env = {**NO_KEY, "AWS_REGION": "", "AWS_PROFILE": "work", "AWS_CONFIG_FILE": config}
    on_bedrock(env=env).run("Hello")
    assert verified(server.requests[0]) == ("WORK", "ap-south-1")


class TestCredentialProcess(conformance.CredentialConformance):
    factory = bedrock
    reply = converse_reply
    variables: ClassVar = {
        **NO_KEY,
        "BEDROCK_BASE_URL": "{url}",
        "AWS_CONFIG_FILE": "{folder}/config",
    }

    def issue(self, token):
        issued = self.folder / "issued.json"
        (self.folder / "config").write_text(f"[default]\ncredential_process = cat {issued}\n")
        keys = {"AccessKeyId": "ROLE", "SecretAccessKey": "secret-of-ROLE", "SessionToken": token}
        # botocore refreshes what has only minutes left.
        soon = (datetime.now(UTC) + timedelta(minutes=1)).isoformat()
        issued.write_text(json.dumps({"Version": 1, **keys, "Expiration": soon}) if token else "")

    def verify(self, sent):
        assert verified(sent) == ("ROLE", "eu-west-1")


def test_keys_of_the_process_are_not_used_for_another_mapping(
    on_bedrock, server, mode, monkeypatch
):
    for name, value in KEYS.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(errors.AuthError, match="No credentials were found") as caught:
        mode.run(on_bedrock(env=NO_KEY))
    assert (caught.value.request_sent, server.connections) == (False, 0)


@pytest.mark.parametrize("variable", ["BEDROCK_API_KEY", "AWS_BEARER_TOKEN_BEDROCK"])
def test_an_api_key_outranks_signing(on_bedrock, server, variable):
    server.add(converse_reply("Hi"))
    on_bedrock(env={**KEYS, variable: "fake-key"}).run("Hello")
    assert server.requests[0].headers["authorization"] == "Bearer fake-key"


@pytest.mark.parametrize(
    ("env", "url"),
    [
        ({"AWS_DEFAULT_REGION": "us-gov-west-1"}, "bedrock-runtime.us-gov-west-1.amazonaws.com/"),
        ({"AWS_REGION": "cn-north-1"}, "bedrock-runtime.cn-north-1.amazonaws.com.cn/"),
        ({"BEDROCK_MODEL": PROFILE_ARN}, "bedrock-runtime.us-west-2.amazonaws.com/model/arn%3Aaws"),
    ],
)
def test_the_region_chooses_the_address(env, url):
    client = bedrock(Settings({"BEDROCK_API_KEY": "fake-key", **env}))
    assert client.encode(ASK).url.startswith(f"https://{url}")
    assert client.host is None


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"BEDROCK_API_KEY": "k"}, "Set AWS_REGION"),
        ({**KEYS, "AWS_REGION": "example.com/"}, "AWS_REGION must be a region"),
        ({**KEYS, "AWS_SECRET_ACCESS_KEY": ""}, "Set AWS_SECRET_ACCESS_KEY"),
        ({"AWS_PROFILE": "missing"}, r"profile \(missing\) could not be found"),
    ],
)
def test_a_bad_setting_is_named(env, message):
    with pytest.raises(errors.ConfigurationError, match=message):
        bedrock(Settings(env))
