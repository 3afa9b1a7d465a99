from typing import ClassVar

from agentloop_gemini import gemini
from agentloop_gemini.testing import SAMPLES, gemini_reply
from google.oauth2.credentials import Credentials

from agentloop.testing import conformance


class TestGemini(conformance.ProviderConformance):
    factory = gemini
    variables: ClassVar = {"GEMINI_BASE_URL": "{url}", "GEMINI_API_KEY": "{key}"}
    reply = gemini_reply
    samples = SAMPLES


def with_token(settings):
    return gemini(settings, Credentials(settings.secret("TOKEN")))


class TestVertex(TestGemini):
    factory = with_token
    variables: ClassVar = {
        "GEMINI_BASE_URL": "{url}",
        "GOOGLE_CLOUD_PROJECT": "shop",
        "TOKEN": "{key}",
    }
