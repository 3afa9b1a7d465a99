"""The checks for credentials that expire, or that sign each request."""

# ruff: noqa: S101

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from traceback import TracebackException
from typing import Any, ClassVar

import pytest

from agentloop import errors
from agentloop.agent import Agent
from agentloop.client import as_client
from agentloop.config import Settings
from agentloop.provider import LLMClient
from agentloop.retry import Retrying
from agentloop.testing._modes import MODES, Mode
from agentloop.testing._recording import real_calls
from agentloop.testing._server import Received, Reply, ScriptedServer
from agentloop.testing.conformance._contract import REQUEST

TOKENS = ("canary0First0Token/Of+The0Suite", "canary0Second0Token/Of+The0Suite")


@pytest.mark.parametrize("mode", MODES, ids=str)
class CredentialConformance:
    """Subclass this under a name that starts with `Test`, and supply `issue` and these.

    Attributes:
        factory: What your entry point names: from `Settings` to a client.
        variables: Those that it reads. `{url}` stands for the server, and `{folder}` for `folder`.
        reply: As for `ProviderConformance`.
        folder: An empty directory for this test, for a source that reads files.
    """

    factory: ClassVar[Callable[[Settings], LLMClient]]
    variables: ClassVar[Mapping[str, str]]
    reply: ClassVar[Callable[..., Any]]
    folder: Path

    def issue(self, token: str | None) -> None:
        """Have your source of credentials give `token` from now on, or fail if that is None.

        Each token must count as expired at once, so that the client asks for the next.
        """
        raise NotImplementedError(f"{type(self).__name__} must define issue(token).")

    def verify(self, sent: Received) -> None:
        """Assert that a request's signature holds. Leave this out if yours are not signed."""

    @pytest.fixture(autouse=True)
    def _serve(self, tmp_path: Path) -> Iterator[None]:
        self.folder = tmp_path
        with real_calls(True), ExitStack() as self._opened:  # the models here are scripted
            self._server = self._opened.enter_context(ScriptedServer())
            self.issue(TOKENS[0])
            yield
        for sent in self._server.requests:
            self.verify(sent)

    def _client(self, *replies: Any) -> LLMClient:
        self._server.add(*replies)
        env = {
            name: value.replace("{url}", self._server.url).replace("{folder}", str(self.folder))
            for name, value in {**self.variables, "no_proxy": "*"}.items()
        }
        made = as_client(type(self).factory(Settings(env, max_attempts=1)))
        return self._opened.enter_context(Retrying(made, 2, 0.001))

    def _then_expiring(self, reply: Reply) -> Callable[[Received], Reply]:
        def answer(sent: Received) -> Reply:
            self.issue(TOKENS[1])
            return reply

        return answer

    def _tokens_sent(self) -> list[list[str]]:
        return [[t for t in TOKENS if t in str(sent.headers)] for sent in self._server.requests]

    def test_a_later_call_gets_the_new_token(self, mode: Mode) -> None:
        client = self._client(type(self).reply("One."), type(self).reply("Two."))
        mode.complete(client, REQUEST)
        self.issue(TOKENS[1])
        assert mode.complete(client, REQUEST).text == "Two."
        assert self._tokens_sent() == [[TOKENS[0]], [TOKENS[1]]]

    def test_a_retry_gets_the_new_token(self, mode: Mode) -> None:
        client = self._client(self._then_expiring(Reply("", 500)), type(self).reply("Here."))
        assert mode.complete(client, REQUEST).attempts == 2
        assert self._tokens_sent() == [[TOKENS[0]], [TOKENS[1]]]

    def test_no_token_follows_a_redirect_to_another_origin(self, mode: Mode) -> None:
        with ScriptedServer() as other, pytest.raises(errors.ProviderError):
            mode.complete(self._client(Reply("", 307, {"location": other.url})), REQUEST)
        assert not any(token in str(sent) for sent in other.requests for token in TOKENS)

    def test_no_token_is_in_an_error_a_log_or_a_repr(
        self, mode: Mode, caplog: pytest.LogCaptureFixture
    ) -> None:
        caplog.set_level(logging.DEBUG)

        def echo(status: int) -> Callable[[Received], Reply]:
            def answer(sent: Received) -> Reply:
                self.issue(TOKENS[1])
                return Reply({"message": f"You sent {' '.join(sent.headers.values())}"}, status)

            return answer

        client = self._client(echo(500), echo(401))
        with pytest.raises(errors.AuthError) as caught:
            mode.run(Agent(client=client))
        assert self._tokens_sent() == [[TOKENS[0]], [TOKENS[1]]]
        trace = TracebackException.from_exception(caught.value, capture_locals=True)
        clients = [vars(member) for member in as_client(client).members()]
        shown = "".join([*trace.format(), caplog.text, repr((caught.value.summary, clients))])
        assert [token for token in TOKENS if token in shown] == []

    def test_a_source_that_fails_sends_nothing_and_can_recover(self, mode: Mode) -> None:
        self.issue(None)
        client = self._client(type(self).reply("Here."))  # making it must ask for no token
        with pytest.raises(errors.ProviderError) as caught:
            mode.complete(client, REQUEST)
        assert (caught.value.request_sent, self._server.requests) == (False, [])
        self.issue(TOKENS[1])
        assert mode.complete(client, REQUEST).text == "Here."
