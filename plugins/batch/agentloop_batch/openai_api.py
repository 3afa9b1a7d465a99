"""OpenAI's Batch API: a file of requests goes up, and files of replies and errors come down."""

from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote

import httpx2
import openai
from openai.types import Batch, FileObject

from agentloop.errors import ProviderError, ProviderTimeout, ProviderUnavailable, RateLimited
from agentloop.wire import Json
from agentloop_batch.api import CANCELLED, BatchApi, BatchStatus, Outcome, item_id, json_lines

_PATHS = {"responses": "/responses", "chat": "/chat/completions"}
_ENDED = ("completed", "failed", "expired", "cancelled")
_LABEL, _SIZE = "agentloop_label", "agentloop_size"
QUEUE_FULL_WAIT_SECONDS = 120.0


class OpenAIBatches(BatchApi):
    """For the Responses and Chat Completions APIs."""

    max_items = 50_000
    max_bytes = 200_000_000

    def _new_sdk(self, http_client: Any) -> Any:
        address = self._address(_PATHS[self._client.codec.api])
        # The endpoint's headers name the account. The SDK would add one from the environment.
        no_account: Any = dict.fromkeys(("OpenAI-Organization", "OpenAI-Project"), openai.omit)
        return openai.OpenAI(
            api_key=self._key, default_headers=no_account, http_client=http_client, **address
        )

    def submit(self, label: str, bodies: Sequence[bytes]) -> BatchStatus:
        """Upload the requests, and create a batch that has the label in its metadata."""
        path = f"/v1{_PATHS[self._client.codec.api]}"
        content = b"".join(
            b'{"custom_id":"%b","method":"POST","url":"%b","body":%b}\n'
            % (item_id(label, number).encode(), path.encode(), body)
            for number, body in enumerate(bodies)
        )
        try:
            with self._provider_errors():
                upload = {
                    "body": {"purpose": "batch"},
                    "files": {"file": (f"{label}.jsonl", content)},
                }
                file = self._post("/files", FileObject, "multipart/form-data", **upload)
        except ProviderError as error:
            error.request_sent = False  # a file alone starts nothing
            raise
        order = {
            "input_file_id": file.id,
            "endpoint": path,
            "completion_window": "24h",
            "metadata": {_LABEL: label, _SIZE: str(len(bodies))},
        }
        with self._provider_errors():
            return _status_of(self._post("/batches", Batch, "application/json", body=order))

    def status(self, batch_id: str) -> BatchStatus:
        """Look a batch up."""
        with self._provider_errors():
            return _status_of(self._batch(batch_id))

    def _batch(self, batch_id: str) -> Batch:
        return self._get(f"/batches/{quote(batch_id, safe='')}", Batch)

    def cancel(self, batch_id: str) -> None:
        """Ask for a batch to end early."""
        with self._provider_errors():
            self._post(f"/batches/{quote(batch_id, safe='')}/cancel", object, "application/json")

    def newest_first(self) -> Iterator[BatchStatus]:
        """The project's batches."""
        with self._provider_errors():
            for fields in self._listed("/batches", "after"):
                yield _status_of(Batch.construct(**fields))

    def results(self, batch: BatchStatus) -> dict[str, Outcome]:
        """The lines of both files, and for an item without one, why the batch ended early."""
        with self._provider_errors():
            whole = self._batch(batch.id)
            found = self._unanswered(whole, batch)
            for file_id in filter(None, (whole.error_file_id, whole.output_file_id)):
                file = self._get(f"/files/{quote(file_id, safe='')}/content", httpx2.Response)
                found |= {
                    each["custom_id"]: self._outcome(each) for each in json_lines(file.content)
                }
            return found

    def _outcome(self, line: Json) -> Outcome:
        response = line.get("response") or {}
        status, body = response.get("status_code"), response.get("body")
        if status == 200 and isinstance(body, dict):
            return body
        error = line.get("error") or {}
        if ending := _ending(str(error.get("code")).removeprefix("batch_")):
            return ending
        return self._failure(body or line, status)

    def _unanswered(self, whole: Batch, batch: BatchStatus) -> dict[str, Outcome]:
        """A batch that fails its validation runs nothing, also for a fault in a single line."""
        usual, by_line = _ending(whole.status), {}
        for error in (whole.errors and whole.errors.data) or ():
            if error.code == "token_limit_exceeded":  # of all the batches that are queued
                usual = RateLimited(error.message or "", retry_after=QUEUE_FULL_WAIT_SECONDS)
            elif error.line:
                by_line[error.line - 1] = self._failure({"error": error.to_dict()}, 400)
            else:
                usual = self._failure({"error": error.to_dict()}, 400)
        if usual is None or not batch.label:
            return {}
        return {item_id(batch.label, n): by_line.get(n, usual) for n in range(batch.size)}


def _ending(status: str) -> ProviderError | None:
    return {
        "expired": ProviderTimeout("The batch expired before this call was made."),
        "cancelled": ProviderError(CANCELLED),
        "failed": ProviderUnavailable("The batch failed before this call was made."),
    }.get(status)


def _status_of(batch: Batch) -> BatchStatus:
    counts, metadata = batch.request_counts, batch.metadata or {}
    return BatchStatus(
        id=batch.id,
        ended=batch.status in _ENDED,
        # The provider's count is 0 until the batch has been validated.
        size=int(metadata.get(_SIZE) or (counts.total if counts else 0)),
        finished=counts.completed + counts.failed if counts else 0,
        created_at=float(batch.created_at),
        label=metadata.get(_LABEL, ""),
    )
