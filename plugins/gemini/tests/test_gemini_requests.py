"""What is sent. The fixture `gemini` also checks each request against the SDK's types."""

import base64
from typing import Literal

import pytest
import vendor_rules
from agentloop_gemini.testing import gemini_reply
from agentloop_tools import code_execution, web_fetch, web_search
from pydantic import BaseModel, Field

from agentloop import Transcript, tool
from agentloop.errors import ConfigurationError, OptionIgnored
from agentloop.testing import call
from agentloop.transcript import AudioPart, DocumentPart, ImagePart, VideoPart

VERTEX = {"GOOGLE_GENAI_USE_VERTEXAI": "true"}
PICTURE = ImagePart.from_bytes(b"\x89PNG picture", "image/png")
PAPER = DocumentPart.from_bytes(b"%PDF paper", "application/pdf")
SOUND = AudioPart.from_bytes(b"RIFF\x24\0\0\0WAVEfmt ", "audio/x-wav")


class Tide(BaseModel):
    hour: int


def look_up(port: str) -> str:
    """Find the tide."""
    return '{"$ref": "#/six"}'


@pytest.fixture(autouse=True)
def _answer(server):
    server.default = gemini_reply('{"hour": 6}')


def test_a_first_request(gemini, server, mode):
    mode.run(gemini(system="Be brief.", temperature=0, stop_sequences=["END"]), "When?")
    (sent,) = server.requests
    method = "streamGenerateContent?alt=sse" if mode.streamed else "generateContent"
    assert sent.path == f"/v1beta/models/gemini-4-hydrogen:{method}"
    assert sent.headers["x-goog-api-key"] == "fake-key"
    assert sent.json == {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "generationConfig": {
            "maxOutputTokens": 16_000,
            "temperature": 0,
            "stopSequences": ["END"],
            "thinkingConfig": {"includeThoughts": True},
        },
        "contents": [{"role": "user", "parts": [{"text": "When?"}]}],
    }


@pytest.mark.parametrize(
    ("model", "effort", "config"),
    [
        ("gemini-helium", "xhigh", {"thinkingLevel": "XHIGH", "includeThoughts": True}),
        ("gemini-3.8-flash", "none", {"thinkingBudget": 0}),
        ("gemini-2.5-flash-lite", "low", {"thinkingBudget": 1024, "includeThoughts": True}),
        ("gemini-2.5-flash-lite", None, None),
        ("gemini-2.0-flash", None, None),
    ],
)
def test_an_effort_is_sent_as_the_model_takes_it(gemini, server, model, effort, config):
    gemini(model=model, reasoning_effort=effort).run("When?")
    assert server.requests[0].json["generationConfig"].get("thinkingConfig") == config


@pytest.mark.parametrize(
    ("model", "option"),
    [
        ("gemini-3.1-pro-preview", {"reasoning_effort": "minimal"}),
        ("gemini-2.5-pro", {"reasoning_effort": "none"}),
        ("gemini-4-neon", {"reasoning_effort": "max"}),
        ("gemini-4-neon", {"cache": False}),
    ],
)
def test_an_option_that_only_tunes_is_left_out(gemini, server, model, option):
    with pytest.warns(OptionIgnored, match=next(iter(option))):
        gemini(model=model, **option).run("When?")
    assert server.requests[0].json["generationConfig"]["thinkingConfig"] == {
        "includeThoughts": True
    }


@pytest.mark.parametrize(
    ("tools", "options", "named"),
    [
        ([web_search(allowed_domains=["a.example"])], {}, "allowed_domains"),
        ([web_search(blocked_domains=["a.example"])], {}, "blocked_domains"),
        ([web_fetch(max_uses=1)], {}, "max_uses"),
        ([web_search()], {"tool_choice": "required"}, "tool_choice"),
        ([], {"stop_sequences": list("abcdef")}, "stop_sequences"),
    ],
)
def test_what_gemini_cannot_honour_is_refused(gemini, server, tools, options, named):
    with pytest.raises(ConfigurationError, match=named):
        gemini(tools, **options).run("When?")
    assert not server.requests


def test_hosted_tools_stand_beside_functions(gemini, server):
    search = web_search(blocked_domains=["a.example"])
    strict = tool(look_up, strict=True)
    gemini([strict, search, web_fetch(), code_execution()], env=VERTEX).run("When?")
    sent = server.requests[0].json
    assert sent["tools"][1:] == [
        {"googleSearch": {"excludeDomains": ["a.example"]}},
        {"urlContext": {}},
        {"codeExecution": {}},
    ]
    assert sent["toolConfig"] == {
        "functionCallingConfig": {"mode": "VALIDATED"},
        "includeServerSideToolInvocations": True,
    }


def test_no_tool_means_no_hosted_tool_either(gemini, server):
    gemini([look_up, web_search()], tool_choice="none").run("When?")
    sent = server.requests[0].json
    assert [list(entry) for entry in sent["tools"]] == [["functionDeclarations"]]
    assert sent["toolConfig"] == {"functionCallingConfig": {"mode": "NONE"}}


@pytest.mark.parametrize(
    ("model", "tools", "options", "native"),
    [
        ("gemini-4-hydrogen", [look_up, web_search()], {}, True),
        ("gemini-4-hydrogen", [look_up], {"tool_choice": "required"}, False),
        ("gemini-2.5-flash", [], {}, True),
        ("gemini-2.5-flash", [look_up], {}, False),
        ("gemma-4-31b-it", [], {}, False),
    ],
)
def test_typed_output_uses_the_schema_mode_where_it_can(
    gemini, server, model, tools, options, native
):
    result = gemini(tools, model, **options).run_result("When?", output_type=Tide)
    sent = server.requests[0].json
    assert result.output == Tide(hour=6)
    assert ("responseJsonSchema" in sent["generationConfig"]) == native
    assert ("hour" in str(sent.get("systemInstruction"))) != native


class Port(BaseModel):
    kind: Literal["port"]
    is_open: Literal[True]
    code: str = Field(pattern="^[A-Z]+$")
    tide: Tide = Field(description="The next one.")
    feeders: list["Port"]
    parent: "Port | None"


def test_a_schema_keeps_geminis_rules_and_its_meaning(gemini, server):
    def dock(port: Port, place: tuple[int, str]) -> None:
        """Dock."""

    answer = '{"kind": "port", "is_open": true, "code": "A", "tide": {"hour": 6}, '
    server.add(gemini_reply(answer + '"feeders": [], "parent": null}'))
    assert gemini([dock]).run_result("Where?", output_type=Port).output.code == "A"
    sent = server.requests[0].json
    (declared,) = sent["tools"][0]["functionDeclarations"]
    for schema in declared["parametersJsonSchema"], sent["generationConfig"]["responseJsonSchema"]:
        vendor_rules.check_gemini_json("dock", schema, False)
        for words in ("^[A-Z]+$", "The next one.", "One of: [true]", 'give: ["feeders", "parent"]'):
            assert words in str(schema)


def test_a_name_that_gemini_refuses_is_replaced_and_mapped_back(gemini, server, mode):
    server.add(gemini_reply(call("tool.2fa", port="Hull")))
    result = mode.run(gemini([tool(look_up, name="2fa")]))
    assert [r.is_error for r in result.transcript.messages[2].tool_results] == [False]
    assert server.requests[1].body.count(b'"name":"tool.2fa"') == 3


def test_a_result_is_text_and_a_failure_is_an_error(gemini, server):
    server.add(gemini_reply(call("look_up", port="Hull"), call("look_up")))
    gemini([look_up]).run("When?")
    first, second = [p["functionResponse"] for p in server.requests[1].json["contents"][2]["parts"]]
    assert first["response"] == {"output": '{"$ref": "#/six"}'}
    assert list(second["response"]) == ["error"]


def test_every_kind_of_media_in_a_prompt(gemini, server):
    linked = VideoPart(url="https://youtu.be/tides"), ImagePart(url="gs://charts/a.png")
    gemini().run([PICTURE, PAPER, SOUND, *linked])
    assert server.requests[0].json["contents"][0]["parts"] == [
        {"inlineData": {"mimeType": "image/png", "data": PICTURE.data}},
        {"inlineData": {"mimeType": "application/pdf", "data": PAPER.data}},
        {"inlineData": {"mimeType": "audio/wav", "data": SOUND.data}},
        {"fileData": {"mimeType": "video/mp4", "fileUri": "https://youtu.be/tides"}},
        {"fileData": {"mimeType": "image/png", "fileUri": "gs://charts/a.png"}},
    ]


@pytest.mark.parametrize(("model", "inside"), [("gemini-4-neon", 2), ("gemini-2.5-pro", 0)])
def test_a_tools_media_goes_in_its_result_or_after_it(gemini, server, model, inside):
    server.add(gemini_reply(call("record")))
    gemini([tool(lambda: [PICTURE, PAPER, SOUND], name="record")], model).run("Listen.")
    _, _, results, files = server.requests[1].json["contents"]
    (result,) = results["parts"]
    parts = result["functionResponse"].get("parts", [])
    assert len(parts) == inside
    sent = [part["inlineData"]["data"] for part in (*parts, *files["parts"][1:])]
    assert sent == [PICTURE.data, PAPER.data, SOUND.data]


def test_a_generated_image_is_kept_and_can_be_edited_by_any_model(gemini, server, mode):
    drawn = {"inlineData": {"mimeType": "image/png", "data": PICTURE.data}}
    signed = {**drawn, "thoughtSignature": "c2ln"}
    server.add(gemini_reply({**drawn, "thought": True}, signed))
    saved = mode.run(gemini(model="gemini-nano-banana-2.1")).transcript.model_dump_json()
    assert server.requests[0].json["generationConfig"]["responseModalities"] == ["TEXT", "IMAGE"]
    for model, signature in [
        ("gemini-nano-banana-2.1", b"sig"),
        ("gemini-4-neon", b"skip_thought_signature_validator"),
    ]:
        transcript = Transcript.model_validate_json(saved)
        assert transcript.messages[1].content == (PICTURE,)
        transcript.add_user_message("Bluer.")
        mode.run(gemini(model=model), transcript)
        last = server.requests[-1].json["contents"][1]["parts"][-1]
        assert last == {**drawn, "thoughtSignature": base64.b64encode(signature).decode()}
