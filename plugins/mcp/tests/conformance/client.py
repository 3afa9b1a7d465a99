"""The client that the conformance suite starts: an agent that calls the scenario's tools."""

import json
import os
import sys
import time

import httpx2
import jwt
from agentloop_mcp import MCPServers
from mcp.client import oauth

from agentloop import Agent
from agentloop.testing import FakeClient, call

URL, SCENARIO = sys.argv[-1], os.environ["MCP_CONFORMANCE_SCENARIO"]
CONTEXT = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
SAMPLES = {"integer": 1, "number": 1, "string": "a", "boolean": True, "object": {}, "array": []}


def stay_on_loopback(event, arguments):
    """Some scenarios name hosts that a client must not trust. A slip must not reach them."""
    if event == "socket.getaddrinfo" and arguments[0] not in (
        "localhost",
        b"localhost",
        "127.0.0.1",
        b"127.0.0.1",
    ):
        raise OSError(f"{arguments[0]!r} is not on loopback")


def browse(url):
    httpx2.get(url, follow_redirects=True, trust_env=False)


def oauth_entry():
    entry = {
        key: CONTEXT[key] for key in ("client_id", "client_secret", "issuer") if key in CONTEXT
    }
    if SCENARIO == "auth/client-credentials-basic":
        entry["grantType"] = "client_credentials"
    if SCENARIO == "auth/basic-cimd":
        entry["clientMetadataUrl"] = "https://conformance-test.local/client-metadata.json"
    return entry


async def signed_assertion(audience):
    client, key = CONTEXT["client_id"], CONTEXT["private_key_pem"]
    claims = {"iss": client, "sub": client, "aud": audience, "exp": int(time.time()) + 60}
    return jwt.encode(claims, key, CONTEXT["signing_algorithm"])


async def workload_token(grant):
    return CONTEXT["valid_jwt"]


async def exchanged_identity(grant):
    form = {
        "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
        "requested_token_type": "urn:ietf:params:oauth:token-type:id-jag",
        "subject_token_type": "urn:ietf:params:oauth:token-type:id_token",
        "subject_token": CONTEXT["idp_id_token"],
        "client_id": CONTEXT["idp_client_id"],
        "audience": grant.issuer,
        "resource": grant.resource,
    }
    async with httpx2.AsyncClient(trust_env=False) as http:
        return (await http.post(CONTEXT["idp_token_endpoint"], data=form)).json()["access_token"]


def own_auth():
    """The grants that no config can describe are given as `auth=`, as a user would give them."""
    grant = {
        "auth/client-credentials-jwt": oauth.client_credentials,
        "auth/wif-jwt-bearer": oauth.jwt_bearer(workload_token),
        "auth/enterprise-managed-authorization": oauth.jwt_bearer(exchanged_identity),
    }.get(SCENARIO)
    if grant is None:
        return {}
    metadata = httpx2.URL(URL).join("/.well-known/oauth-protected-resource/mcp")
    client = oauth.RegisteredClient(
        issuer=httpx2.get(metadata, trust_env=False).json()["authorization_servers"][0],
        client_id=CONTEXT["client_id"],
        client_secret=CONTEXT.get("client_secret"),
        token_endpoint_auth_method="client_secret_basic" if "client_secret" in CONTEXT else None,
        assertion_provider=signed_assertion if "private_key_pem" in CONTEXT else None,
    )
    settings = {URL: oauth.ServerSettings(client=client, grant=grant, scopes=[])}
    app = oauth.OAuthApp("conformance", store=oauth.InMemoryOAuthStore(), server_settings=settings)
    return {"s": app.auth(URL, user_id="service")}


def calls_of(tools):
    if "toolCalls" in CONTEXT:
        return [call(f"s_{each['name']}", **each["arguments"]) for each in CONTEXT["toolCalls"]]
    if SCENARIO == "json-schema-2020-12-preservation":
        focal, echo = tools
        return [call(echo.name, schema=focal.schema.parameters)]
    return [call(each.name, **samples_of(each.schema.parameters)) for each in tools]


def samples_of(schema):
    kinds = {name: each.get("type") for name, each in schema["properties"].items()}
    return {name: SAMPLES.get(kinds.get(name), "a") for name in schema.get("required", ())}


def answer(question):
    """Agree to what is required, and leave the rest to the form's defaults."""
    return samples_of(question.schema)


def main():
    sys.addaudithook(stay_on_loopback)
    config = {"s": {"type": "http", "url": URL, "oauth": oauth_entry()}}
    with MCPServers(config, sign_in=browse, on_question=answer, auth=own_auth()) as servers:
        calls = calls_of(servers.tools)
        result = Agent(servers.tools, client=FakeClient(*calls, "Done")).run_result("Go")
        for message in result.transcript.messages:
            print(*(each.content for each in message.tool_results), file=sys.stderr)
        if SCENARIO == "http-standard-headers":
            server = servers.server("s")
            server.read(server.resources()[0].uri)
            server.prompt(server.prompts()[0].name)


if __name__ == "__main__":
    main()
