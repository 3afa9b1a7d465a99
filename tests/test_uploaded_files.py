"""A file that was uploaded to a provider is named by its id there, and nowhere else."""

import pytest
from agentloop_anthropic.testing import messages_reply
from agentloop_openai.testing import chat_reply, responses_reply
from pydantic import ValidationError

from agentloop import Agent, Transcript
from agentloop.errors import ConfigurationError
from agentloop.testing import call
from agentloop.transcript import DocumentPart, ImagePart

APIS = {
    "messages": ("anthropic", messages_reply),
    "responses": ("openai:gpt-5.4", responses_reply),
    "completions": ("openai:gpt-5.4", chat_reply),
}


def agent_on(server, api, *tools):
    model, reply = APIS[api]
    prefix, server.default = model.partition(":")[0].upper(), reply("Read.")
    env = {f"{prefix}_API_KEY": "fake", f"{prefix}_BASE_URL": server.url, "OPENAI_API": api}
    return Agent.from_env(env, tools, model=model)


@pytest.mark.parametrize(
    ("api", "kind", "block"),
    [
        ("messages", ImagePart, {"type": "image", "source": {"type": "file", "file_id": "f1"}}),
        (
            "messages",
            DocumentPart,
            {"type": "document", "source": {"type": "file", "file_id": "f1"}},
        ),
        ("responses", ImagePart, {"type": "input_image", "file_id": "f1", "detail": "auto"}),
        ("responses", DocumentPart, {"type": "input_file", "file_id": "f1"}),
        ("completions", DocumentPart, {"type": "file", "file": {"file_id": "f1"}}),
    ],
)
def test_an_uploaded_file_is_saved_and_sent_by_its_id(server, api, kind, block):
    transcript = Transcript()
    transcript.add_user_message([kind.from_upload(APIS[api][0].partition(":")[0], "f1")])
    with agent_on(server, api) as agent:
        agent.converse(Transcript.model_validate_json(transcript.model_dump_json()))
    sent = server.requests[0].json
    assert (sent.get("input") or sent["messages"])[0]["content"] == [block]


@pytest.mark.parametrize(
    ("api", "provider", "reason"),
    [
        ("messages", "openai", "uploaded to openai"),
        ("responses", "anthropic", "uploaded to anthropic"),
        ("completions", "openai", "no images by id"),
    ],
)
def test_one_that_cannot_be_read_is_refused_from_a_user_and_noted_from_a_tool(
    server, api, provider, reason
):
    def scan() -> ImagePart:
        """Scan the page."""
        return ImagePart.from_upload(provider, "f1")

    with agent_on(server, api, scan) as agent:
        with pytest.raises(ConfigurationError, match=f"'f1'.*{reason}"):
            agent.run([scan()])
        server.add(APIS[api][1](call("scan")))
        assert agent.run("Scan it.") == "Read."
    assert reason.encode() in server.requests[1].body


@pytest.mark.parametrize(
    "fields",
    [{"file_id": "f1"}, {"file_id": "f1", "provider": "openai", "url": "https://a.example"}],
)
def test_an_id_needs_its_provider_and_no_other_source(fields):
    with pytest.raises(ValidationError, match="file_id"):
        DocumentPart(**fields)
