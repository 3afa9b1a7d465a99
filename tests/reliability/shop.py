"""A model that follows the plan in its prompt and refuses a broken history, and tools for it.

Run as a program, this finishes stored conversations, for a test to kill at any moment.
"""

import asyncio
import json
import os
import sys
import time

from agentloop_openai.testing import chat_reply
from agentloop_sqlite import SQLiteStore

from agentloop import Agent, ApprovalRequired, current_call, hookimpl, tool
from agentloop.testing import MODES
from agentloop.transcript import ToolCallPart, Transcript


def charge(deps) -> str:
    receipt = deps(current_call().call_id)
    time.sleep(0.001)
    return receipt


async def email(deps) -> str:
    receipt = deps(current_call().call_id)
    await asyncio.sleep(0.001)
    return receipt


TOOLS = [
    tool(charge),
    tool(email),
    tool(charge, name="lookup", idempotent=True),
    tool(charge, name="refund", needs_approval=True),
    tool(charge, name="migrate", parallel_safe=False),
]


def make_plan(random):
    """The names of the tools to call in each round."""
    names = ["charge", "email", "lookup", "refund", "migrate"]
    return [random.choices(names, k=random.randint(1, 3)) for _ in range(random.randint(1, 3))]


def prompt_for(name, plan):
    return json.dumps({"name": name, "plan": plan})


def call_ids(name, plan):
    return [
        [f"{name}-{turn}-{place}-{tool_name}" for place, tool_name in enumerate(tool_names)]
        for turn, tool_names in enumerate(plan)
    ]


def answer(request):
    """The plan's next calls, or at its end all the results. A wrong history fails the test."""
    prompt, *history = [m for m in request.json["messages"] if m["role"] != "system"]
    turns = call_ids(**json.loads(prompt["content"]))
    done = sum(message["role"] == "assistant" for message in history)
    sent = [m.get("tool_call_id") or [call["id"] for call in m["tool_calls"]] for m in history]
    assert sent == [item for ids in turns[:done] for item in (ids, *ids)]
    if done == len(turns):
        results = [m["content"].removeprefix("Error: ") for m in history if m["role"] == "tool"]
        return chat_reply("Results: ", json.dumps(results))(request)
    calls = [ToolCallPart(id=each, tool_name=each.rpartition("-")[2]) for each in turns[done]]
    return chat_reply("Working.", *calls)(request)


def expected_answer(results):
    return f"Results: {json.dumps(results)}"


class Logbook:
    """Appends to a file that outlives a kill: each effect, and what the run says it has done."""

    def __init__(self, path):
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def write(self, *words):
        os.write(self._descriptor, f"{' '.join(words)}\n".encode())

    def __call__(self, call_id):
        self.write("effect", call_id)
        return f"did {call_id}"

    @hookimpl
    def on_response(self, response):
        for call in response.tool_calls:
            self.write("call", call.id)

    @hookimpl
    def on_tool_end(self, call):
        self.write("result", call.id)


def finish(agent, name, plan, mode):
    start, decisions = Transcript() if name in agent.store else prompt_for(name, plan), None
    while True:
        try:
            return mode.run(agent, start, conversation_id=name, decisions=decisions)
        except ApprovalRequired as pause:
            start, decisions = Transcript(), {call.id: True for call in pause.calls}


def main(store_path, log_path, plans):
    log = Logbook(log_path)
    with (
        SQLiteStore(store_path) as store,
        Agent.from_env(os.environ, TOOLS, store=store, deps=log, hooks=[log]) as agent,
    ):
        for number, (name, plan) in enumerate(json.loads(plans).items()):
            finish(agent, name, plan, MODES[number % len(MODES)])


if __name__ == "__main__":
    main(*sys.argv[1:])
