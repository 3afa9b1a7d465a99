"""A support agent behind HTTP: streamed replies, refunds that wait for staff, and no lost state.

    STAFF_TOKEN=... uvicorn --factory support_api:create_app

The header X-Customer stands in for your own login.
"""

import json
import os
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, Any

from agentloop_sqlite import SQLiteStore
from fastapi import Body, FastAPI, Header, HTTPException
from fastapi.responses import StreamingResponse

from agentloop import Agent, AgentLoopError, ApprovalRequired, Transcript, current_call, tool
from agentloop.events import DeltasDiscarded, TextDelta

PAYMENTS: dict[str, tuple[str, str, int]] = {}


@dataclass
class Customer:
    name: str


@tool(needs_approval=True, idempotent=True)
def refund(order_id: str, cents: int, deps: Customer) -> str:
    """Refund one of the customer's orders."""
    call = current_call()  # its ids are the idempotency key, which makes it safe to run again
    PAYMENTS[f"{call.context.conversation_id}/{call.call_id}"] = (deps.name, order_id, cents)
    return "Refunded."


async def lines(agent: Agent, start: str | Transcript, **options: Any) -> AsyncIterator[str]:
    """One run, as JSON Lines."""
    last: dict[str, Any]
    try:
        async with agent.astream(start, **options) as stream:
            async for event in stream:
                if isinstance(event, TextDelta):
                    yield json.dumps({"text": event.text}) + "\n"
                elif isinstance(event, DeltasDiscarded):
                    yield json.dumps({"discard": True}) + "\n"
        last = {"status": stream.result.summary.status}
    except ApprovalRequired as pause:
        last = {"waiting": {call.id: call.arguments for call in pause.calls}}
    except AgentLoopError as error:
        last = {"error": type(error).__name__}
    yield json.dumps(last) + "\n"


def create_app(env: Mapping[str, str] = os.environ) -> FastAPI:
    staff_token = env["STAFF_TOKEN"].encode()
    store = SQLiteStore(env.get("SUPPORT_DATABASE", "support.db"))
    agent = Agent.from_env(env, [refund], system="You help a shop's customers.", store=store)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with store, agent:
            yield

    app = FastAPI(lifespan=lifespan)

    def respond(start: str | Transcript, customer: str, **options: Any) -> StreamingResponse:
        run = lines(agent, start, conversation_id=customer, deps=Customer(customer), **options)
        return StreamingResponse(run, media_type="application/jsonl")

    @app.post("/messages")
    async def message(
        text: Annotated[str, Body(embed=True)], x_customer: Annotated[str, Header(min_length=1)]
    ) -> StreamingResponse:
        return respond(text, x_customer)

    @app.post("/customers/{customer}/decisions")
    async def decide(
        customer: str, decisions: dict[str, bool], x_staff_token: Annotated[str, Header()]
    ) -> StreamingResponse:
        if not secrets.compare_digest(x_staff_token.encode(), staff_token):
            raise HTTPException(403)
        return respond(Transcript(), customer, decisions=decisions)

    return app
