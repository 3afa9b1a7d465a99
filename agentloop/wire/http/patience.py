"""How long one attempt may wait, and the errors for when the network lets it down."""

import time

from agentloop.errors import Phase, ProviderError, ProviderTimeout, ProviderUnavailable
from agentloop.waiting import Waiter

CONNECT_SECONDS = 10.0


class Patience:
    """A limit on each silence, under a hard deadline that no dripping server can move."""

    def __init__(self, waiter: Waiter, deadline: float, silence_seconds: float) -> None:
        self.waiter, self.deadline, self.silence_seconds = waiter, deadline, silence_seconds

    def until(self) -> float:
        """When a wait that begins now must end."""
        return min(self.deadline, time.monotonic() + self.silence_seconds)

    def until_connected(self) -> float:
        """The same, for setting up a connection."""
        return min(self.until(), time.monotonic() + CONNECT_SECONDS)


def network_error(phase: Phase, host: str, cause: BaseException) -> ProviderError:
    """A typed error for a failure below HTTP."""
    sent = phase not in ("connect", "tls", "proxy")
    kinds = " ".join(kind.__name__ for kind in type(cause).__mro__)
    if "Timeout" in kinds:
        return ProviderTimeout(f"{host} timed out ({phase}).", phase=phase, request_sent=sent)
    message = f"The connection to {host} failed ({phase}): {str(cause) or type(cause).__name__}"
    if untrusted := "SSLCertVerificationError" in kinds:
        message += ". To trust another authority, name its certificate in SSL_CERT_FILE."
    error = ProviderUnavailable(message, phase=phase, request_sent=sent)
    error.retryable = not untrusted
    return error


def proxy_refusal(status: int) -> ProviderError:
    """A typed error for a proxy that would not pass the request on."""
    kind = ProviderUnavailable if status >= 500 else ProviderError
    message = f"The proxy refused the connection with HTTP {status}."
    return kind(message, status_code=status, phase="proxy", request_sent=False)
