"""A scripted model behind each API, with a meter. It searches for a tool that it cannot see."""

import json
import math
import re
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from agentloop_anthropic.testing import messages_reply
from agentloop_openai.testing import responses_reply
from jobs import ANSWER, SECONDS_TO_WRITE_A_CALL, Job, tool_name
from meter import (
    ANTHROPIC_LOOKBACK,
    Cache,
    Counts,
    Json,
    anthropic_blocks,
    openai_blocks,
    references,
)

from agentloop.testing import Received, Reply

FOUND_BY_A_SEARCH = 5


class Provider:
    """Plays one job. A search by the provider is billed as a second pass over the input."""

    lookback: float
    history: str

    def __init__(self, job: Job) -> None:
        self.job, self.cost, self.results_seen = job, 0.0, set[str]()
        self._cache, self._rounds, self._ids = Cache(self.lookback), Counter[int](), count()

    def __call__(self, request: Received) -> Reply:
        body = request.json
        history = json.dumps(body[self.history])
        task = max(map(int, re.findall(r"\[task (\d+)\]", history)))
        self.results_seen.update(re.findall(r"know about (call-\d+)\.", history))
        rounds = self.job.rounds[self._rounds[task] :]
        wanted = [tool_name(number) for number in rounds[0]] if rounds else []
        passes, pieces = [self._charge(body, [])], []
        if hidden := [name for name in wanted if name not in self._visible(body)]:
            pieces, is_hosted = self._search(body, hidden[0])
            if not is_hosted:
                return self._reply(pieces, passes, request)
            passes.append(self._charge(body, pieces))
        self._rounds[task] += 1
        pieces += [self._call(body, name) for name in wanted] or [ANSWER]
        reply = self._reply(pieces, passes, request)
        return _paced(reply, len(wanted)) if self.job.seconds else reply

    def _new_call(self) -> tuple[str, Json]:
        key = f"call-{next(self._ids)}"
        return key, {"key": key, "fields": ["all"], "limit": 10, "archived": False}

    def _billed(self, counts: Counts) -> Counts:
        self.cost += counts.cost
        return counts


def _query(schema: Json, name: str) -> Json:
    """The arguments for a library's own search tool."""
    words, field = name.replace("_", " "), schema["required"][0]
    return {field: [words] if schema["properties"][field].get("type") == "array" else words}


class Anthropic(Provider):
    lookback, history = ANTHROPIC_LOOKBACK, "messages"

    def _charge(self, body: Json, searched: list[Json]) -> Counts:
        turn = [{"role": "assistant", "content": searched}] if searched else []
        blocks = anthropic_blocks(body | {"messages": [*body["messages"], *turn]})
        return self._billed(self._cache.charge(blocks))

    def _visible(self, body: Json) -> set[str]:
        shown = {tool["name"] for tool in body.get("tools", ()) if not tool.get("defer_loading")}
        return shown | set(references(body["messages"]))

    def _search(self, body: Json, name: str) -> tuple[list[Json], bool]:
        call_id, tools = f"search-{next(self._ids)}", {t["name"]: t for t in body["tools"]}
        if own := tools.get("search_tools"):
            arguments = _query(own["input_schema"], name)
            return [
                {"type": "tool_use", "id": call_id, "name": own["name"], "input": arguments}
            ], False
        deferred = sorted(each for each in tools if tools[each].get("defer_loading"))
        names = (deferred * 2)[deferred.index(name) :][:FOUND_BY_A_SEARCH]
        found = [{"type": "tool_reference", "tool_name": each} for each in names]
        result = {"type": "tool_search_tool_search_result", "tool_references": found}
        use = {"id": call_id, "name": "tool_search_tool_bm25", "input": {"query": name}}
        return [
            {"type": "server_tool_use", **use},
            {"type": "tool_search_tool_result", "tool_use_id": call_id, "content": result},
        ], True

    def _call(self, body: Json, name: str) -> Json:
        call_id, arguments = self._new_call()
        return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}

    def _reply(self, pieces: list[Json], passes: list[Counts], request: Received) -> Reply:
        plain, written, read = map(sum, zip(*passes, strict=True))
        usage = {"input_tokens": plain, "output_tokens": 50}
        usage |= {"cache_creation_input_tokens": written, "cache_read_input_tokens": read}
        return messages_reply(*pieces, usage=usage)(request)


class OpenAI(Provider):
    lookback, history = math.inf, "input"

    def _charge(self, body: Json, searched: list[Json]) -> Counts:
        blocks = openai_blocks(body | {"input": [*body["input"], *searched]})
        return self._billed(self._cache.charge(blocks, uncached=body.get("instructions") or ""))

    def _visible(self, body: Json) -> set[str]:
        shown = [
            tool for tool in _functions(body.get("tools", ())) if not tool.get("defer_loading")
        ]
        loaded = [tool for item in body["input"] for tool in _functions(item.get("tools", ()))]
        return {tool["name"] for tool in shown + loaded}

    def _search(self, body: Json, name: str) -> tuple[list[Json], bool]:
        """OpenAI's own search loads what the model names: here, one function alone."""
        number = next(self._ids)
        search = next(tool for tool in body["tools"] if tool["type"] == "tool_search")
        call = {"type": "tool_search_call", "id": f"ts_{number}", "status": "completed"}
        if search.get("execution") == "client":
            call |= {"execution": "client", "call_id": f"search-{number}"}
            return [call | {"arguments": _query(search["parameters"], name)}], False
        found = _holder(body, name)
        if "tools" in found:
            found = found | {"tools": [each for each in found["tools"] if each["name"] == name]}
        call |= {"execution": "server", "call_id": None}
        output = call | {"type": "tool_search_output", "id": f"tso_{number}", "tools": [found]}
        return [call | {"arguments": {"paths": [found["name"]]}}, output], True

    def _call(self, body: Json, name: str) -> Json:
        (call_id, arguments), holder = self._new_call(), _holder(body, name)
        call = {"type": "function_call", "id": f"fc_{call_id}", "call_id": call_id, "name": name}
        if not holder or "tools" in holder or holder.get("defer_loading"):
            call["namespace"] = holder.get("name", name)
        return call | {"arguments": json.dumps(arguments), "status": "completed"}

    def _reply(self, pieces: list[Json], passes: list[Counts], request: Received) -> Reply:
        plain, written, read = map(sum, zip(*passes, strict=True))
        usage = {
            "input_tokens": plain + written + read,
            "input_tokens_details": {"cached_tokens": read, "cache_write_tokens": written},
            "output_tokens": 50,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": plain + written + read + 50,
        }
        reply = responses_reply(*pieces, usage=usage)(request)
        if reply.chunks is None:
            return replace(reply, body=reply.body | {"object": "response", "created_at": 1})
        return reply


def _functions(tools: list[Json]) -> list[Json]:
    return [each for tool in tools for each in tool.get("tools") or [tool] if "name" in each]


def _holder(body: Json, name: str) -> Json:
    """The entry of `tools` that declares a function: itself, or its namespace."""
    holders = (t for t in body["tools"] if name in [each["name"] for each in _functions([t])])
    return next(holders, {})


def _paced(reply: Reply, calls: int) -> Reply:
    """Each call takes a while to write, whether the reply is streamed or not."""
    if reply.chunks is None:
        return replace(reply, delay_seconds=calls * SECONDS_TO_WRITE_A_CALL)

    def chunks() -> Iterator[bytes]:
        for chunk in reply.pieces():
            yield chunk
            if re.search(rb'content_block_start.*"tool_use"|output_item\.added', chunk):
                time.sleep(SECONDS_TO_WRITE_A_CALL)

    return replace(reply, chunks=chunks())


PROVIDERS = {"anthropic": Anthropic, "openai": OpenAI}
