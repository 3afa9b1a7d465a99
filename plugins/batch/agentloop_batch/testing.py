"""Both batch APIs on loopback, for `agentloop.testing.ScriptedServer`."""

import json
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email import message_from_bytes
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from agentloop.testing import Received, Reply
from agentloop.wire import Json


@dataclass
class FakeBatch:
    """A batch that the server was given.

    Attributes:
        requests: By item id, each as it would have arrived alone.
        replies: By item id, once it has ended. Text stands for an ending, such as "expired".
        fields: Further ones for the batch's JSON, which outrank the usual ones.
    """

    id: str
    requests: dict[str, Received]
    replies: dict[str, Reply | str] | None = None
    created_at: float = field(default_factory=time.time)
    fields: Json = field(default_factory=dict)


class BatchApis:
    """Use it as `ScriptedServer(default=BatchApis(answer))`.

    Args:
        answer: Gives the `Reply` to an item, as to a request of its own, or else "expired" or
            "cancelled".

    Attributes:
        batches: Oldest first.
        paused: While this is set, only a cancel ends a batch. Otherwise its first look-up does.
    """

    def __init__(self, answer: Callable[[Received], Reply | str]) -> None:
        self.answer, self.paused = answer, False
        self.batches: list[FakeBatch] = []
        self._files: dict[str, list[Json]] = {}
        self._lock = threading.Lock()

    def __call__(self, request: Received) -> Reply:
        """Answer a request to either API."""
        url = urlsplit(request.path)
        is_anthropic = url.path.startswith("/v1/messages/")
        describe = _anthropic_batch if is_anthropic else _openai_batch
        path = url.path.removeprefix("/v1/").removeprefix("messages/").split("/")
        with self._lock:
            batch = next((each for each in self.batches if each.id in path), None)
            match request.method, *path:
                case "POST", "files":
                    return self._upload(request)
                case "POST", "batches":
                    return Reply(describe(self._create(request, is_anthropic)))
                case "GET", "batches":
                    return self._page(dict(parse_qsl(url.query)), describe)
                case "GET", "batches", _ if batch:
                    if not self.paused and batch.replies is None:
                        batch.replies = {n: self.answer(r) for n, r in batch.requests.items()}
                    return Reply(describe(batch))
                case "POST", "batches", _, "cancel" if batch:
                    if batch.replies is None:
                        batch.replies = dict.fromkeys(batch.requests, "cancelled")
                    return Reply(describe(batch))
                case "GET", "batches", _, "results" if batch:
                    return _lines(batch, _anthropic_line, lambda reply: True)
                case "GET", "files", file_id, "content":
                    kind, _, number = file_id.partition("_")
                    batch, wanted = self.batches[int(number)], kind == "output"
                    return _lines(batch, _openai_line, lambda reply: _succeeded(reply) == wanted)
        return Reply({"error": {"type": "not_found_error", "message": "Not found."}}, 404)

    def _upload(self, request: Received) -> Reply:
        heading = f"content-type: {request.headers['content-type']}\n\n".encode()
        parts: Any = message_from_bytes(heading + request.body).get_payload()
        form = {
            part.get_param("name", header="content-disposition"): part.get_payload(decode=True)
            for part in parts
        }
        if form["purpose"] != b"batch":
            return Reply({"error": {"message": "The purpose must be batch."}}, 400)
        lines = form["file"].splitlines()
        self._files[file_id := f"input_{len(self._files)}"] = list(map(json.loads, lines))
        return Reply({"id": file_id, "object": "file"})

    def _create(self, request: Received, is_anthropic: bool) -> FakeBatch:
        given, requests = request.json, {}
        for item in given["requests"] if is_anthropic else self._files[given["input_file_id"]]:
            body = json.dumps(item["params" if is_anthropic else "body"]).encode()
            path = item.get("url", "/v1/messages")
            requests[item["custom_id"]] = Received("POST", path, request.headers, body)
        fields = {} if is_anthropic else {"metadata": given.get("metadata")}
        self.batches.append(FakeBatch(f"batch_{len(self.batches)}", requests, fields=fields))
        return self.batches[-1]

    def _page(self, query: dict[str, str], describe: Callable[[FakeBatch], Json]) -> Reply:
        after = query.get("after") or query.get("after_id")
        older = self.batches[: int(after.removeprefix("batch_")) if after else None][::-1]
        page = [describe(batch) for batch in older[: int(query.get("limit", 20))]]
        last_id = page[-1]["id"] if page else None
        return Reply({"data": page, "has_more": len(page) < len(older), "last_id": last_id})


def _succeeded(reply: Reply | str) -> bool:
    return isinstance(reply, Reply) and reply.status == 200


def _lines(
    batch: FakeBatch, write: Callable[[Reply | str], Json], wanted: Callable[[Reply | str], bool]
) -> Reply:
    """In reverse, since neither API keeps the order."""
    replies = reversed((batch.replies or {}).items())
    lines = [{"custom_id": name, **write(reply)} for name, reply in replies if wanted(reply)]
    return Reply("".join(f"{json.dumps(line, ensure_ascii=False)}\n" for line in lines))


def _counts(batch: FakeBatch) -> tuple[int, int]:
    replies = (batch.replies or {}).values()
    succeeded = sum(map(_succeeded, replies))
    return succeeded, len(replies) - succeeded


def _openai_batch(batch: FakeBatch) -> Json:
    (succeeded, failed), number = _counts(batch), batch.id.removeprefix("batch_")
    return {
        "id": batch.id,
        "object": "batch",
        "status": "in_progress" if batch.replies is None else "completed",
        "created_at": int(batch.created_at),
        "request_counts": {"total": len(batch.requests), "completed": succeeded, "failed": failed},
        "output_file_id": f"output_{number}" if succeeded else None,
        "error_file_id": f"errors_{number}" if failed else None,
        **batch.fields,
    }


def _openai_line(reply: Reply | str) -> Json:
    if isinstance(reply, str):
        return {"response": None, "error": {"code": f"batch_{reply}", "message": "Not run."}}
    return {"response": {"status_code": reply.status, "body": reply.body}, "error": None}


def _anthropic_batch(batch: FakeBatch) -> Json:
    succeeded, failed = _counts(batch)
    counts = {"succeeded": succeeded, "errored": failed, "canceled": 0, "expired": 0}
    return {
        "id": batch.id,
        "type": "message_batch",
        "processing_status": "in_progress" if batch.replies is None else "ended",
        "created_at": datetime.fromtimestamp(batch.created_at, UTC).isoformat(),
        "request_counts": {"processing": len(batch.requests) - succeeded - failed, **counts},
        **batch.fields,
    }


def _anthropic_line(reply: Reply | str) -> Json:
    result: dict[str, Any]
    if isinstance(reply, str):
        result = {"type": "canceled" if reply == "cancelled" else reply}
    elif reply.status == 200:
        result = {"type": "succeeded", "message": reply.body}
    else:
        result = {"type": "errored", "error": reply.body}
    return {"result": result}
