"""A chat service for tests, whose model acts out the script that a prompt holds.

A script is a JSON list of replies, and a reply is a list of pieces: text, or an object with one of
the keys in `Actor.exchange`. Gates and effects are files, so that any process can see them.
"""

import asyncio
import json
import os
import uuid
from pathlib import Path

from agentloop_web import ChatApp, User
from fastapi import FastAPI

from agentloop import Agent, Allow, Deny, current_call, hookimpl, tool
from agentloop.client import Client
from agentloop.errors import AuthError, ProviderUnavailable
from agentloop.events import TextDelta, ThinkingDelta, ToolCallDelta
from agentloop.provider import ModelResponse, StopReason, Usage
from agentloop.retry import Retrying
from agentloop.store import open_store
from agentloop.transcript import (
    Citation,
    HostedToolPart,
    Source,
    TextPart,
    ThinkingPart,
    ToolCallPart,
)

INTERNALS = "db-password-hunter2"


def script(*replies):
    return json.dumps(replies)


def calling(name, **arguments):
    return {"call": name, "with": arguments}


async def gate(folder, name):
    """Say that we are here, and wait until the test opens the gate."""
    (folder / f"{name}.reached").touch()
    while not (folder / name).exists():
        await asyncio.sleep(0.01)


def note(folder, line):
    with (folder / "effects").open("a") as effects:
        effects.write(f"{line}\n")


def effects(folder):
    return (folder / "effects").read_text().splitlines() if (folder / "effects").exists() else []


def seen(request):
    """What the model was shown, less the scripts."""
    return [
        part.content if part.type == "tool_result" else getattr(part, "text", part.type)
        for message in request.messages
        for part in message.content
        if not getattr(part, "text", "").startswith("[") and part.type != "tool_call"
    ]


class Actor(Client):
    name, model, offline = "actor", "actor-1", True

    def __init__(self, folder):
        self.folder = folder

    def pieces(self, request):
        last = max(n for n, each in enumerate(request.messages) if each.written_by_user)
        prompt, since = request.messages[last].text, request.messages[last:]
        if not prompt.startswith("["):
            return [{"recite": True}] if prompt == "recite" else ["Re: ", prompt]
        replies = json.loads(prompt)
        return replies[min(sum(each.role == "assistant" for each in since), len(replies) - 1)]

    def is_first_time(self, name):
        is_first = not (self.folder / name).exists()
        (self.folder / name).touch()
        return is_first

    async def exchange(self, request, call):
        parts, stop_reason = [], StopReason.END_TURN
        for piece in self.pieces(request):
            match piece:
                case {"once": name, "then": inner} if self.is_first_time(name):
                    pieces = inner
                case _:
                    pieces = [piece]
            for each in pieces:
                match each:
                    case {"gate": name}:
                        (self.folder / f"{name}.reached").touch()
                        while not (self.folder / name).exists():
                            await call.waiter.sleep(0.01)
                    case {"sleep": seconds}:
                        await call.waiter.sleep(seconds)
                    case {"fail": "briefly"}:
                        raise ProviderUnavailable(INTERNALS)
                    case {"fail": _}:
                        raise AuthError(INTERNALS)
                    case {"stop": reason}:
                        stop_reason = StopReason(reason)
                    case _:
                        for delta in self.say(each, request, parts):
                            yield delta
        usage = Usage(input_tokens=10, output_tokens=5)
        yield ModelResponse(
            content=parts, stop_reason=stop_reason, usage=usage, model="actor-1", provider="actor"
        )

    def say(self, piece, request, parts):
        match piece:
            case str():
                parts.append(TextPart(text=piece))
                yield TextDelta(piece)
            case {"recite": _}:
                yield from self.say(" | ".join([request.system, *seen(request)]), request, parts)
            case {"think": text}:
                parts.append(ThinkingPart(text=text))
                yield ThinkingDelta(text)
            case {"cite": url}:
                parts[-1] = TextPart(text=parts[-1].text, citations=[Citation(url=url, title="T")])
            case {"search": url}:
                found = [Source(url=url)]
                parts.append(HostedToolPart(kind="web_search", output="1 page", sources=found))
            case {"call": name, "with": arguments}:
                id, text = piece.get("id", f"call_{uuid.uuid4().hex}"), json.dumps(arguments)
                index = sum(part.type == "tool_call" for part in parts)
                parts.append(ToolCallPart(id=id, tool_name=name, arguments=arguments))
                yield ToolCallDelta(text[:3], index, name, id)
                yield ToolCallDelta(text[3:], index, name, id)


class Guards:
    @hookimpl
    def before_prompt(self, message):
        return Deny(INTERNALS) if message.text == "forbidden" else None

    @hookimpl
    def before_tool(self, call):
        if call.tool_name == "refund" and call.arguments["cents"] > 1000:
            return Allow(arguments={"cents": 1000})


def shop_agent(folder, store, **arguments):
    async def pack(item: str, wait: str = "", seconds: float = 0, deps=None):
        """Pack an item."""
        note(folder, f"pack {item} for {deps}")
        current_call().emit({"packing": item})
        await (gate(folder, wait) if wait else asyncio.sleep(seconds))
        return {"packed": item}

    @tool(needs_approval=True)
    def refund(cents: int):
        """Pay money back."""
        note(folder, f"refund {cents}")
        return f"Refunded {cents}."

    @tool(external=True)
    def locate() -> str:
        """Ask the browser where it is."""

    @tool(external=True, needs_approval=True)
    def paste() -> str:
        """Read the clipboard."""

    def crash():
        """Fail."""
        raise ZeroDivisionError(INTERNALS)

    client = Retrying(Actor(folder), first_wait_seconds=0.001)
    clerk = Agent([pack, refund], client=client, name="clerk", system="Clerk.")
    tools = [pack, refund, locate, paste, crash, clerk.as_tool("Delegate.")]
    settings = {"name": "shop", "system": "Shop.", "hooks": [Guards()], **arguments}
    return Agent(tools, client=client, store=store, **settings)


def identify(request):
    name = request.headers.get("x-user")
    return User(name, deps=name.title()) if name else None


def create_app():
    """For `uvicorn --factory`."""
    folder, location = Path(os.environ["SHOP_FOLDER"]), os.environ["SHOP_STORE"]
    if location.startswith("postgresql://"):
        from agentloop_postgres import PostgresStore

        store = PostgresStore(location, lease_seconds=float(os.environ["SHOP_LEASE"]))
    else:
        store = open_store(location)
    agent = shop_agent(folder, store)
    chat = ChatApp(agent, identify=identify, deps_for=str.title, recovery_seconds=0.5)
    app = FastAPI(lifespan=chat.lifespan)
    app.mount("/chat", chat)
    return app
