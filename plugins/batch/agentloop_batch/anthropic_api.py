"""Anthropic's Message Batches API. A batch has no label, and shows its ids only at its end."""

from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote

import anthropic
import httpx
import httpx2
from anthropic.types.messages import MessageBatch

from agentloop.errors import ConfigurationError, ProviderError, ProviderTimeout
from agentloop.wire import Json, WireClient
from agentloop_batch.api import CANCELLED, BatchApi, BatchStatus, Outcome, item_id, json_lines

_PATH = "/v1/messages/batches"
_CLOUDS = ("AnthropicBedrock", "AnthropicBedrockMantle", "AnthropicFoundry", "AnthropicVertex")


class AnthropicBatches(BatchApi):
    """For the Messages API."""

    max_items = 100_000
    max_bytes = 256_000_000

    @classmethod
    def check(cls, client: WireClient) -> None:
        """The clouds that host Claude do not have this API."""
        super().check(client)
        if isinstance(client.settings.http_client, httpx.Client):
            raise ConfigurationError(
                "Anthropic's SDK, which sends the batches, takes no client of httpx. "
                "Give http_client an httpx2.Client or an anthropic.Anthropic."
            )
        for kind in type(client.settings.http_client).__mro__:
            if kind.__name__ in _CLOUDS:
                raise ConfigurationError(f"{kind.__name__} has no Message Batches API.")

    def _new_sdk(self, http_client: Any) -> Any:
        address = self._address("/v1/messages")
        return anthropic.Anthropic(auth_token=self._key, http_client=http_client, **address)

    def submit(self, label: str, bodies: Sequence[bytes]) -> BatchStatus:
        """Post the bodies as they are. The SDK's `create` would parse and copy each of them."""
        requests = b",".join(
            b'{"custom_id":"%b","params":%b}' % (item_id(label, number).encode(), body)
            for number, body in enumerate(bodies)
        )
        with self._provider_errors():
            content = b'{"requests":[%b]}' % requests
            return _status_of(self._post(_PATH, MessageBatch, "application/json", content=content))

    def status(self, batch_id: str) -> BatchStatus:
        """Look a batch up."""
        with self._provider_errors():
            return _status_of(self._get(f"{_PATH}/{quote(batch_id, safe='')}", MessageBatch))

    def cancel(self, batch_id: str) -> None:
        """Ask for a batch to end early."""
        with self._provider_errors():
            self._post(f"{_PATH}/{quote(batch_id, safe='')}/cancel", object, "application/json")

    def newest_first(self) -> Iterator[BatchStatus]:
        """The workspace's batches."""
        with self._provider_errors():
            for fields in self._listed(_PATH, "after_id"):
                yield _status_of(MessageBatch.construct(**fields))

    def results(self, batch: BatchStatus) -> dict[str, Outcome]:
        """Not from the batch's `results_url`, which could take the key to another origin."""
        with self._provider_errors():
            response = self._get(f"{_PATH}/{quote(batch.id, safe='')}/results", httpx2.Response)
            lines = json_lines(response.content)
            return {line["custom_id"]: self._outcome(line.get("result") or {}) for line in lines}

    def _outcome(self, result: Json) -> Outcome:
        match result:
            case {"type": "succeeded", "message": dict(message)}:
                return message
            case {"type": "expired"}:
                return ProviderTimeout("The batch expired before this call was made.")
            case {"type": "canceled"}:
                return ProviderError(CANCELLED)
        return self._failure(result.get("error"))


def _status_of(batch: MessageBatch) -> BatchStatus:
    counts = batch.request_counts
    finished = counts.succeeded + counts.errored + counts.canceled + counts.expired
    return BatchStatus(
        id=batch.id,
        ended=batch.processing_status == "ended",
        size=finished + counts.processing,
        finished=finished,
        created_at=batch.created_at.timestamp(),
    )
