"""The provider `acme`: Chat Completions, on a server that can also search product manuals."""

from agentloop_openai import ChatCodec, Quirks

from agentloop import Settings
from agentloop.discovery import provider
from agentloop.provider import ModelRequest
from agentloop.wire import Endpoint, Items, WireClient, join_url


class AcmeCodec(ChatCodec):
    def encode_tools(self, request: ModelRequest) -> Items:
        hosted = [{"type": tool.kind, **tool.options} for tool in request.hosted_tools]
        return [*super().encode_tools(request), *hosted]


@provider("Acme", key="ACME_API_KEY", required=("ACME_API_KEY", "ACME_BASE_URL"))
def build(settings: Settings) -> WireClient:
    endpoint = Endpoint(
        provider="acme",
        url=join_url(settings.url("ACME_BASE_URL"), "/chat/completions"),
        headers={"x-acme-key": settings.secret("ACME_API_KEY")},
        key_variable="ACME_API_KEY",
        hosted_tools=frozenset({"manual_search"}),
    )
    return WireClient(AcmeCodec(settings.model or "acme-1", Quirks()), endpoint, settings)
