"""The factory behind the provider `gemini`: which service to call, where, and as whom."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import TYPE_CHECKING

from agentloop import Settings
from agentloop.discovery import provider
from agentloop.errors import ConfigurationError
from agentloop.wire import Endpoint, WireClient, join_url
from agentloop_gemini.codec import GeminiCodec
from agentloop_gemini.hosted import KINDS

if TYPE_CHECKING:
    from google.auth.credentials import Credentials

DEFAULT_MODEL = "gemini-4-hydrogen"
KEY = "GEMINI_API_KEY"
PROJECT, LOCATION = "GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_LOCATION"
KEY_FILE = "GOOGLE_APPLICATION_CREDENTIALS"
# Google's SDK reads both, and the first outranks the second.
VERTEX_SWITCHES = ("GOOGLE_GENAI_USE_ENTERPRISE", "GOOGLE_GENAI_USE_VERTEXAI")

# These names go into a URL unencoded. The first part of a project's may be a domain.
_FORMS = {PROJECT: r"[a-z0-9][a-z0-9.:-]*", LOCATION: r"[a-z][a-z0-9-]*"}
_MODEL = r"\w[\w.@-]*(/\w[\w.@-]*)*"


@provider(
    "Google's Gemini, on the developer API or on Vertex",
    key=KEY,
    required=(KEY,),
    optional=("GEMINI_MODEL", "GEMINI_BASE_URL", *VERTEX_SWITCHES, PROJECT, LOCATION, KEY_FILE),
    features=(
        "streaming",
        "reasoning",
        "images",
        "PDFs",
        "audio",
        "video",
        "typed output",
        *sorted(KINDS),
    ),
)
def gemini(settings: Settings, credentials: Credentials | None = None) -> WireClient:
    """A client for the developer API or for Vertex, as the variables say.

    Args:
        settings: The variables.
        credentials: Of google-auth. They choose Vertex, and take the place of the default ones.
    """
    model = settings.model or settings.require("GEMINI_MODEL", DEFAULT_MODEL)
    if not re.fullmatch(_MODEL, model, re.ASCII):
        raise ConfigurationError(f"{model!r} is no model's name. One is {DEFAULT_MODEL}.")
    key = "GOOGLE_API_KEY" if KEY not in settings.env and "GOOGLE_API_KEY" in settings.env else KEY
    vertex = credentials is not None or _wants_vertex(settings, key)
    model = model.removeprefix("models/")
    endpoint = Endpoint("gemini", "", hosted_tools=KINDS, own_hosts=("googleapis.com",))
    if vertex and (credentials or PROJECT in settings.env or key not in settings.env):
        # Imported here, because google-auth is slow to load and a key needs none of it.
        from agentloop_gemini.credentials import AccessTokens

        url = _project_url(settings, model)
        tokens = AccessTokens(credentials, settings.env.get(KEY_FILE))
        endpoint = replace(endpoint, url=url, credentials=tokens)
    else:
        url = _url_for_key(settings, model, vertex)
        headers = {"x-goog-api-key": settings.secret(key)}
        endpoint = replace(endpoint, url=url, headers=headers, key_variable=key)
    return WireClient(GeminiCodec(model, vertex=vertex), endpoint, settings)


def _wants_vertex(settings: Settings, key: str) -> bool:
    for name in VERTEX_SWITCHES:
        if name in settings.env:
            return settings.choice(name, ("true", "false", "1", "0"), "") in ("true", "1")
    return PROJECT in settings.env and key not in settings.env


def _url_for_key(settings: Settings, model: str, vertex: bool) -> str:
    if vertex:
        return _url(settings, "aiplatform.googleapis.com", "v1beta1", _on_vertex(model))
    resource = model if "/" in model else f"models/{model}"
    return _url(settings, "generativelanguage.googleapis.com", "v1beta", resource)


def _project_url(settings: Settings, model: str) -> str:
    if named := re.match(r"projects/[^/]+/locations/([a-z0-9-]+)/", model):
        location, resource = named[1], model
    else:
        project, location = _name(settings, PROJECT), _name(settings, LOCATION, "global")
        resource = f"projects/{project}/locations/{location}/{_on_vertex(model)}"
    if location == "global":
        host = "aiplatform.googleapis.com"
    elif location in ("us", "eu"):
        host = f"aiplatform.{location}.rep.googleapis.com"
    else:
        host = f"{location}-aiplatform.googleapis.com"
    return _url(settings, host, "v1beta1", resource)


def _on_vertex(model: str) -> str:
    name = model.removeprefix("google/")
    return name if "/" in name else f"publishers/google/models/{name}"


def _name(settings: Settings, variable: str, default: str | None = None) -> str:
    value = settings.require(variable, default).lower()
    if not re.fullmatch(_FORMS[variable], value):
        raise ConfigurationError(f"{variable} must be an id of Google Cloud, not {value!r}.")
    return value


def _url(settings: Settings, host: str, version: str, resource: str) -> str:
    """The model's URL. A base URL may name a version, or be that of the compatible endpoint."""
    base, mark, query = settings.url("GEMINI_BASE_URL", f"https://{host}").partition("?")
    base = re.sub(r"(?<=/v1beta)/openai$", "", base)
    if not re.search(r"[^/]/v\d+((alpha|beta)\d*)?$", base):
        base += f"/{version}"
    return join_url(f"{base}{mark}{query}", f"/{resource}")
