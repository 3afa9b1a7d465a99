"""The provider `acme`: its variables, its URL and its credential."""

from agentloop import Settings
from agentloop.discovery import provider
from agentloop.wire import Endpoint, WireClient, join_url

from .codec import AcmeCodec

KEY = "ACME_API_KEY"
BASE_URL = "ACME_BASE_URL"
MODEL = "ACME_MODEL"


@provider(
    "Acme",
    key=KEY,
    required=(KEY, BASE_URL),
    optional=(MODEL,),
    features=("tools", "streaming"),
)
def build(settings: Settings) -> WireClient:
    """Make a client. The entry point in pyproject.toml names this function."""
    endpoint = Endpoint(
        provider="acme",
        url=join_url(settings.url(BASE_URL), "/chat/completions"),
        headers={"authorization": settings.secret(KEY).bearer()},
        key_variable=KEY,
    )
    model = settings.model or settings.require(MODEL)
    return WireClient(AcmeCodec(model), endpoint, settings)
