"""Every error that agentloop raises on purpose. Code branches on classes and fields, not text."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from pydantic import ValidationError

    from agentloop.provider import AttemptRecord, Usage
    from agentloop.summary import ConversationStatus, ConversationSummary
    from agentloop.transcript import ToolCallPart, Transcript

logger = logging.getLogger("agentloop")
"""Where failures that are not raised go."""

Phase = Literal["connect", "tls", "proxy", "send", "read", "status", "redirect", "body"]


class AgentLoopError(Exception):
    """The base class. An error that ended a run carries its summary and its transcript so far."""

    summary: ConversationSummary | None = None
    transcript: Transcript | None = None


class ConfigurationError(AgentLoopError, ValueError):
    """A setting, tool, hook or argument cannot work as given."""


class TranscriptError(AgentLoopError, ValueError):
    """A transcript is damaged, too new, or breaks an invariant."""


class ToolError(AgentLoopError):
    """Raise this in a tool to show the model a message. Other exceptions show only their class."""


class OutputInvalid(AgentLoopError):
    """The model gave no answer that fits `output_type`."""


class StoreError(AgentLoopError):
    """The store could not read or write."""


class ConversationBusy(StoreError):
    """Another run is advancing this conversation."""


class LoopBudgetExceeded(AgentLoopError):
    """The run reached one of its limits, which `status` names."""

    def __init__(self, message: str, status: ConversationStatus | None = None) -> None:
        super().__init__(message)
        self.status = status


class ApprovalRequired(AgentLoopError):
    """`calls` wait for decisions or results. Resume `transcript` with `decisions={id: True}`."""

    def __init__(self, message: str, calls: tuple[ToolCallPart, ...] = ()) -> None:
        super().__init__(message)
        self.calls = calls


class Blocked(AgentLoopError):
    """A guard denied the prompt or the model's reply, for this `reason`."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason

    @classmethod
    def of(cls, what: str, reason: str) -> Blocked:
        """The error for a "prompt" or a "reply"."""
        return cls(f"The {what} was blocked: {reason or 'no reason was given.'}", reason)


class RunCancelled(AgentLoopError):
    """Someone cancelled the run. Its conversation can go on."""


class RunEnded(AgentLoopError):
    """A message came too late for the run that it was sent to. Start another run with it."""


class ProviderError(AgentLoopError):
    """A model call failed.

    Attributes:
        retry_after: The seconds that the provider asked us to wait.
        phase: How far the attempt got.
        request_sent: Whether the request may have reached the provider.
        retryable: Whether another attempt can help. An adapter may set it on one error.
        outstanding: The reply may still come and be billed, so no retry or fallback follows.
        patience_seconds: Set by an adapter while its server is starting: attempts go on for
            this long, whatever their number.
        attempt_log: Every attempt of the call, once the retry layer has given up.
        usage: What the provider reported for the failed attempt, which the run counts.
        model: The model that was asked, by which that usage is priced.
    """

    retryable = False
    outstanding = False
    patience_seconds = 0.0
    attempt_log: tuple[AttemptRecord, ...] = ()
    usage: Usage | None = None
    model: str | None = None

    def __init__(
        self,
        message: str,
        *,
        provider: str | None = None,
        status_code: int | None = None,
        retry_after: float | None = None,
        request_id: str | None = None,
        phase: Phase | None = None,
        request_sent: bool | None = None,
    ) -> None:
        super().__init__(message)
        self.provider = provider
        self.status_code = status_code
        self.retry_after = retry_after
        self.request_id = request_id
        self.phase = phase
        self.request_sent = request_sent


class AuthError(ProviderError):
    """The credentials are missing, wrong or not allowed to do this."""


class BadRequestError(ProviderError):
    """The provider refused the request as it stands."""


class ContextLengthExceeded(BadRequestError):
    """The conversation does not fit in the model's context window."""


class ModelNotFound(ProviderError):
    """The provider has no model of this name."""


class InsufficientCredits(ProviderError):
    """The account's credit or quota is spent."""


class RateLimited(ProviderError):
    """The provider asked us to slow down."""

    retryable = True


class ProviderTimeout(ProviderError):
    """The provider did not answer in time."""

    retryable = True


class ProviderUnavailable(ProviderError):
    """The provider could not be reached, or failed on its side."""

    retryable = True


class ResponseInvalid(ProviderError):
    """The reply was cut short or made no sense."""

    retryable = True


class OptionIgnored(UserWarning):
    """An option that only tunes a reply was left out, because the target lacks it."""


def describe(error: ValidationError) -> str:
    """Say where and why validation failed, without repeating the input."""
    problems = error.errors(include_url=False, include_input=False, include_context=False)
    lines = [f"{'.'.join(map(str, p['loc']))}: {p['msg']}".removeprefix(": ") for p in problems]
    more = f"; and {len(lines) - 10} more" if len(lines) > 10 else ""
    return "; ".join(lines[:10]) + more


def check_types(**arguments: tuple[object, type]) -> None:
    """Raise `ConfigurationError` for the first argument that is neither None nor of its type."""
    for name, (value, kind) in arguments.items():
        if not (value is None or isinstance(value, kind)):
            given = type(value).__name__
            raise ConfigurationError(f"{name} must be a {kind.__name__} object: got {given}.")
