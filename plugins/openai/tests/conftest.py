import httpx
import pytest

from agentloop import Agent


@pytest.fixture
def agent(server):
    """Makes an agent on the scripted server. `api` is an OPENAI_API, or a compatible server's URL.

    Such a URL is never contacted: its requests are passed to the scripted server.
    """
    opened = []

    def forward(request):
        reply = direct.post(server.url, content=request.read())
        return httpx.Response(reply.status_code, content=reply.content, headers=reply.headers)

    def make(api, tools=(), *, model="scripted", env=None, **arguments):
        variables = {"LLM_RETRY_WAIT_SECONDS": "0.001", **(env or {})}
        if api in ("responses", "completions"):
            variables |= {"OPENAI_API": api, "OPENAI_API_KEY": "key", "OPENAI_BASE_URL": server.url}
            model = f"openai:{model}"
        else:
            variables["COMPATIBLE_BASE_URL"] = api
            model = f"compatible:{model}"
            if api != server.url:
                arguments["http_client"] = httpx.Client(transport=httpx.MockTransport(forward))
        opened.append(Agent.from_env(variables, tools, model=model, **arguments))
        return opened[-1]

    with httpx.Client(trust_env=False, verify=False) as direct:
        yield make
    for each in opened:
        each.close()
