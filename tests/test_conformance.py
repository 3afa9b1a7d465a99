"""The suite passes a sound provider that shares no code with ours, outside this project."""

import subprocess
import sys

from agentloop.provider import ModelResponse, StopReason
from agentloop.testing import FakeClient
from agentloop.testing.conformance import ClientConformance

OUTSIDER = """
import httpx

from agentloop import errors
from agentloop.provider import ModelResponse, StopReason, Usage
from agentloop.testing.conformance import ProviderConformance


class Acme:
    name, model = "acme", "anvil"

    def __init__(self, settings):
        self.url, self.key = settings.url("ACME_URL"), settings.secret("ACME_KEY")
        self.http = httpx.Client(timeout=settings.timeout_seconds, trust_env=False, verify=False)
        self.close = self.http.close

    def complete(self, request):
        asked = request.model_dump(mode="json", exclude={"messages"})
        asked["turns"] = [
            [part.model_dump() for part in message.content if part.type != "thinking"]
            for message in request.messages
        ]
        facts = {"provider": self.name, "request_sent": True}
        try:
            reply = self.http.post(self.url, json=asked, headers={"acme-key": self.key})
            if reply.is_success:
                return ModelResponse.model_validate(reply.json())
            kinds = {400: errors.BadRequestError, 401: errors.AuthError, 429: errors.RateLimited}
            kind = kinds.get(reply.status_code, errors.ProviderUnavailable)
            facts |= {"status_code": reply.status_code, "phase": "status"}
            facts["retry_after"] = float(reply.headers.get("retry-after", 0))
        except httpx.ConnectError:
            kind = errors.ProviderUnavailable
            facts |= {"phase": "connect", "request_sent": False}
        except httpx.TimeoutException:
            kind = errors.ProviderTimeout
        except (httpx.TransportError, ValueError):
            kind = errors.ResponseInvalid
        raise kind("Acme failed.", **facts)


def acme_reply(*pieces, stop="end_turn"):
    parts = [{"type": "text", "text": p} if isinstance(p, str) else p.model_dump() for p in pieces]
    usage = {"input_tokens": 10, "output_tokens": 5}
    return {"content": parts, "stop_reason": stop, "usage": usage}


class TestAcme(ProviderConformance):
    factory = Acme
    variables = {"ACME_URL": "{url}", "ACME_KEY": "{key}"}
    reply = acme_reply
    samples = [(StopReason.MAX_TOKENS, acme_reply("Cut", stop="max_tokens"))]
"""


def test_an_outsiders_provider_passes_with_none_of_our_fixtures(tmp_path):
    (tmp_path / "test_acme.py").write_text(OUTSIDER)
    command = [sys.executable, "-m", "pytest", "-q", "-W", "error"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_testing_package_needs_no_pytest():
    code = "import sys; sys.modules['pytest'] = None; import agentloop.testing"
    subprocess.run([sys.executable, "-c", code], check=True)


class TestFakeClient(ClientConformance):
    samples = ((StopReason.MAX_TOKENS, ModelResponse(content=(), stop_reason="max_tokens")),)

    def reply(*pieces):
        return pieces

    def scripted(self, *replies):
        return FakeClient(*replies)
