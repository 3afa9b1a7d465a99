"""The trials of `agentloop check`: small conversations whose right outcome is known.

A trial returns if all went well, and else raises. Its messages are fixed text, since they go into
a table that users publish.
"""

import asyncio
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import BaseModel

from agentloop import (
    Agent,
    HostedTool,
    ModelOptions,
    Settings,
    Transcript,
    build_client,
    discovery,
    events,
)
from agentloop.errors import AuthError, ProviderError
from agentloop.summary import ConversationResult
from agentloop.transcript import DocumentPart, ImagePart

CODES = {"north": "48213", "south": "97560"}
ASK = "Use the tool to find the code of the locker named north. Reply with that code."
# Half green and half yellow. A model that sees no image can guess one colour, but hardly these two.
PICTURE = ImagePart(
    media_type="image/png",
    data="iVBORw0KGgoAAAANSUhEUgAAAEAAAABACAIAAAAlC+aJAAAAUUlEQVR42u3PMQ0AAAgDsPkXgElEgAQuviY10KTy"
    "avpXBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQuC1H6AS2qjQkVAAAAAElF"
    "TkSuQmCC",
)
# Over 4,096 tokens, since some models cache no shorter prompt.
LONG_SYSTEM = "\n".join(f"Shelf {number} holds the parcels of that route." for number in range(500))
HOSTED_PROMPTS = {
    "web_search": "Search the web for the latest release of Python, and cite a source.",
    "web_fetch": "Fetch https://example.com and give its heading.",
    "code_execution": "Run code to compute the SHA-256 of the word tide.",
}


class WrongAnswer(Exception):
    """The exchange worked, and what came of it is not what was asked for."""


class NotSeen(Exception):
    """Nothing failed, and the feature left no trace. The model may simply lack it."""


class Trial(NamedTuple):
    """A trial, with the bounds that its cost is worked out from.

    Attributes:
        calls: The most model calls that it makes.
        prompt_tokens: The most input of one of them, apart from the model's own earlier replies.
        has_fees: It uses a hosted tool, which costs more than its tokens.
    """

    name: str
    run: Callable[[Agent], None]
    calls: int = 1
    prompt_tokens: int = 1000
    has_fees: bool = False


class Locker(BaseModel):
    """A locker."""

    code: int


def locker_code(name: str) -> str:
    """The code of a locker."""
    return CODES.get(name.strip().lower(), "There is no such locker.")


def photograph() -> ImagePart:
    """Take a photograph of the wall."""
    return PICTURE


def _expect(condition: object, problem: str) -> None:
    if not condition:
        raise WrongAnswer(problem)


def _expect_answer(result: ConversationResult[Any], word: str, problem: str) -> None:
    _expect(result.summary.status == "completed", f"the run ended as {result.summary.status}")
    _expect(word in result.text.lower(), problem)


def _expect_code(result: ConversationResult[Any]) -> None:
    _expect(result.summary.tool_calls, "the model called no tool")
    _expect(not result.summary.tool_errors, "a call did not fit the tool")
    _expect_answer(result, CODES["north"], "the answer lacks the tool's result")


def _text(agent: Agent) -> None:
    result = agent.run_result("What is the capital of France? Answer in one word.")
    _expect_answer(result, "paris", "the answer is wrong")
    if not result.summary.usage.output_tokens:
        raise NotSeen("no usage was reported")


def _tools(agent: Agent) -> None:
    _expect_code(agent.replace(tools=[locker_code]).run_result(ASK))


def _expect_deltas(seen: list[events.Event], result: ConversationResult[Any]) -> None:
    text = "".join(event.text for event in seen if isinstance(event, events.TextDelta))
    _expect(text.strip().endswith(result.text.strip()), "the stream differs from the reply")
    _expect_code(result)
    if not result.summary.usage.output_tokens:
        raise NotSeen("the stream reported no usage")


def _stream(agent: Agent) -> None:
    with agent.replace(tools=[locker_code]).stream(ASK) as stream:
        seen = list(stream)
    _expect_deltas(seen, stream.result)


def _async_stream(agent: Agent) -> None:
    async def run() -> None:
        async with agent.replace(tools=[locker_code]).astream(ASK) as stream:
            seen = [event async for event in stream]
        _expect_deltas(seen, stream.result)

    asyncio.run(run())


def resumed_from(first: Agent | None, agent: Agent) -> None:
    """Go on, from JSON and under a new system prompt, with what `first` or this agent began."""
    earlier = (first or agent).replace(tools=[locker_code], system="Think before you act.")
    saved = earlier.run_result(ASK).transcript.model_dump_json()
    transcript = Transcript.model_validate_json(saved)
    transcript.add_user_message("And of the locker named south?")
    result = agent.replace(tools=[locker_code], system="Be brief.").run_result(transcript)
    _expect_answer(result, CODES["south"], "the second answer lacks the tool's result")


def _typed_output(agent: Agent) -> None:
    result = agent.replace(tools=[locker_code]).run_result(ASK, output_type=Locker)
    _expect(result.summary.status == "completed", f"the run ended as {result.summary.status}")
    _expect(str(result.output.code) == CODES["north"], "the output fits, and has the wrong value")


def _reasoning(agent: Agent) -> None:
    """With a tool, so that the reasoning has to be sent back."""
    options = ModelOptions(reasoning_effort="low")
    prompt = f"Work out which way a compass needle points. {ASK.replace('north', 'after that way')}"
    result = agent.replace(tools=[locker_code], model_options=options).run_result(prompt)
    parts = [part.type for message in result.transcript.messages for part in message.content]
    if "thinking" not in parts and not result.summary.usage.reasoning_tokens:
        raise NotSeen("no reasoning was reported")
    _expect_code(result)


def _expect_colours(result: ConversationResult[Any]) -> None:
    problem = "the model did not see the image"
    _expect_answer(result, "green", problem)
    words = set(re.findall("[a-z]+", result.text.lower()))
    _expect("yellow" in words and not words & {"red", "blue"}, problem)


def _image(agent: Agent) -> None:
    _expect_colours(agent.run_result([PICTURE, "Name the two colours of this image."]))


def _image_result(agent: Agent) -> None:
    prompt = "Photograph the wall. Name its two colours."
    result = agent.replace(tools=[photograph]).run_result(prompt)
    _expect(result.summary.tool_calls, "the model called no tool")
    try:
        _expect_colours(result)
    except WrongAnswer:
        # A client that takes no images sends a note in place of a tool's, but refuses a user's.
        with suppress(WrongAnswer, ProviderError):
            _image(agent)
        raise


def _pdf(agent: Agent) -> None:
    document = DocumentPart.from_bytes(
        _pdf_with("The password is walnut."), "application/pdf", "a.pdf"
    )
    result = agent.run_result([document, "Which password does this document give?"])
    _expect_answer(result, "walnut", "the model did not read the PDF")


def _pdf_with(text: str) -> bytes:
    drawing = f"BT /F 14 Tf 20 50 Td ({text}) Tj ET"
    font = "<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 240 100]/Contents 4 0 R/Resources{font}>>",
        f"<</Length {len(drawing)}>>\nstream\n{drawing}\nendstream",
    ]
    body, index = "%PDF-1.4\n", "xref\n0 5\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        index += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{content}\nendobj\n"
    return f"{body}{index}trailer\n<</Size 5/Root 1 0 R>>\nstartxref\n{len(body)}\n%%EOF\n".encode()


def _caching(agent: Agent) -> None:
    agent = agent.replace(system=LONG_SYSTEM, model_options=ModelOptions(cache=True))
    transcript = agent.run_result("Say ready.").transcript
    transcript.add_user_message("Say done.")
    if not agent.run_result(transcript).summary.usage.cache_read_tokens:
        raise NotSeen("the second request reported no cache read")


def wrong_key(model: str | None, agent: Agent) -> None:
    """Call the same model with a key that is no key."""
    provider = Settings.from_env(os.environ, model=model).provider or agent.client.name
    info = getattr(discovery.load("providers", provider), "info", None)
    if not (info and info.key and os.environ.get(info.key)):
        raise NotSeen("no key is in use")
    settings = Settings.from_env({**os.environ, info.key: "wrong-key"}, model=model)
    with build_client(settings) as client:
        try:
            agent.replace(client=client).run("Say hello.")
        except AuthError:
            return
    raise NotSeen("the server takes any key")


def hosted(tool: HostedTool, agent: Agent) -> None:
    """Have the provider run one of its own tools."""
    prompt = HOSTED_PROMPTS.get(tool.kind, f"Use your {tool.kind} tool once, and say what it gave.")
    result = agent.replace(tools=[tool]).run_result(prompt)
    parts = [part for message in result.transcript.messages for part in message.content]
    calls = [part for part in parts if part.type == "hosted_tool" and part.kind == tool.kind]
    _expect(calls, "the reply shows no use of the tool")
    _expect(not all(call.is_error for call in calls), "the tool failed at the provider")
    _expect(result.text.strip(), "no answer followed the tool")


TRIALS = (
    Trial("text", _text),
    Trial("tools", _tools, 3),
    Trial("stream", _stream, 3),
    Trial("async-stream", _async_stream, 3),
    Trial("resume", lambda agent: resumed_from(None, agent), 5),
    Trial("typed-output", _typed_output, 4),
    Trial("reasoning", _reasoning, 3),
    Trial("image", _image),
    Trial("image-result", _image_result, 4),
    Trial("pdf", _pdf, prompt_tokens=3000),
    Trial("caching", _caching, 2, prompt_tokens=8000),
)
