"""Calls each provider that is set up in the environment, at your expense: `pytest -m live`.

`<PROVIDER>_MODEL` and `<PROVIDER>_BASE_URL` apply as usual.
"""

import os
from itertools import permutations

import pytest
from agentloop_tools import code_execution, hosted_calls, sources, web_fetch, web_search
from pydantic import BaseModel

from agentloop import Agent, Transcript
from agentloop.errors import AuthError
from agentloop.transcript import ImagePart

pytestmark = [pytest.mark.live, pytest.mark.timeout(600)]

# The variable that shows a provider to be set up, and what to set beside it.
SETUPS = {
    "anthropic": ("ANTHROPIC_API_KEY", {}),
    "openai": ("OPENAI_API_KEY", {"OPENAI_API": "responses"}),
    # GPT-6 models take tools on Responses only.
    "openai-chat": ("OPENAI_API_KEY", {"OPENAI_API": "completions", "OPENAI_MODEL": "gpt-5.4"}),
    "openrouter": ("OPENROUTER_API_KEY", {}),
    "gemini": ("GEMINI_API_KEY", {}),
    "bedrock": ("BEDROCK_API_KEY", {}),
    "compatible": ("COMPATIBLE_BASE_URL", {}),
    "vllm": ("VLLM_BASE_URL", {}),
    "modal": ("MODAL_ENDPOINT_URL", {}),
}
ASK = "Use the tool to find the code of the locker named north. Reply with that code."
RED_SQUARE = (
    "iVBORw0KGgoAAAANSUhEUgAAAEAAAABACAIAAAAlC+aJAAAAS0lEQVR42u3PQQkAAAgAsetfWiP4FgYrsKZeS0BAQEBA"
    "QEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEDgsqnc8OJg6Ln3AAAAAElFTkSuQmCC"
)
every_setup = pytest.mark.parametrize("setup", SETUPS)


def locker_code(name: str) -> str:
    """The code of a locker."""
    return {"north": "48213", "south": "97560"}[name.lower()]


def agent_for(setup, tools=(), env=None, **arguments):
    key, settings = SETUPS[setup]
    if not os.environ.get(key, "").strip():
        pytest.skip(f"{key} is not set")
    variables = {**os.environ, **settings, **(env or {})}
    provider = setup.partition("-")[0]
    return Agent.from_env(variables, tools, model=provider, max_iterations=8, **arguments)


@every_setup
def test_a_tool_loop_finishes(setup, mode):
    with agent_for(setup, [locker_code]) as agent:
        result = mode.run(agent, ASK)
    assert "48213" in result.text
    assert result.summary.usage.output_tokens > 0


@every_setup
def test_a_typed_result_follows_a_tool_call(setup):
    class Locker(BaseModel):
        code: int

    with agent_for(setup, [locker_code]) as agent:
        assert agent.run_result(ASK, output_type=Locker).output == Locker(code=48213)


@pytest.mark.parametrize("setup", ["anthropic", "openai", "openai-chat", "openrouter", "gemini"])
def test_an_image_in_a_result_is_seen(setup):
    def photograph() -> ImagePart:
        """Take a photograph of the wall."""
        return ImagePart(data=RED_SQUARE, media_type="image/png")

    with agent_for(setup, [photograph]) as agent:
        assert "red" in agent.run("Photograph the wall, and name its colour.").lower()


@every_setup
def test_a_conversation_goes_on_under_a_new_system_prompt(setup):
    with agent_for(setup, [locker_code], system="Think before you act.") as agent:
        transcript = agent.run_result(ASK).transcript
    transcript.add_user_message("And of the locker named south?")
    with agent_for(setup, [locker_code], system="Be brief.") as agent:
        assert "97560" in agent.run_result(transcript).text


@pytest.mark.parametrize(("first", "second"), list(permutations(list(SETUPS)[:5], 2)))
def test_a_saved_conversation_moves_to_another_api(first, second):
    with agent_for(first, [locker_code]) as one, agent_for(second, [locker_code]) as other:
        saved = one.run_result(ASK).transcript.model_dump_json()
        transcript = Transcript.model_validate_json(saved)
        transcript.add_user_message("Repeat that code.")
        assert "48213" in other.run_result(transcript).text


@pytest.mark.parametrize("setup", ["anthropic", "openai", "openrouter", "gemini"])
@pytest.mark.parametrize(
    ("hosted", "prompt"),
    [
        (web_search(), "Search the web for the latest release of Python, and cite a source."),
        (web_fetch(), "Fetch https://example.com and give its heading."),
        (code_execution(), "Run code to compute the SHA-256 of the word tide."),
    ],
    ids=["web_search", "web_fetch", "code_execution"],
)
def test_a_hosted_tool_leaves_its_trace(setup, hosted, prompt):
    with agent_for(setup) as plain:
        if hosted.kind not in plain.client.hosted_tools:
            pytest.skip(f"{setup} has no {hosted.kind}")
        transcript = Agent([hosted], client=plain.client).run_result(prompt).transcript
    assert hosted.kind in [call.kind for call in hosted_calls(transcript)]
    if hosted.kind == "web_search":
        assert sources(transcript)
    assert transcript.messages[-1].text


@pytest.mark.parametrize("setup", ["anthropic", "openai", "openrouter", "gemini"])
def test_a_wrong_key_is_an_auth_error(setup):
    with agent_for(setup, env={SETUPS[setup][0]: "wrong-key"}) as agent, pytest.raises(AuthError):
        agent.run("Hello")
