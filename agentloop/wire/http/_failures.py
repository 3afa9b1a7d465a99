"""Typed errors for what goes wrong below the API: in the network, or in HTTP itself."""

import ssl
import sys
from collections.abc import Sequence

from agentloop.errors import (
    Phase,
    ProviderError,
    ProviderTimeout,
    ProviderUnavailable,
    ResponseInvalid,
)
from agentloop.secret import chain_of


def _httpx_classes(*names: str) -> tuple[type[BaseException], ...]:
    """httpx2 has the classes of httpx under the same names, and the two are unrelated."""
    libraries = [sys.modules[name] for name in ("httpx", "httpx2") if name in sys.modules]
    return tuple(getattr(library, name) for library in libraries for name in names)


def _find(causes: Sequence[BaseException], *kinds: type[BaseException]) -> BaseException | None:
    return next((cause for cause in causes if isinstance(cause, kinds)), None)


def _phase(causes: Sequence[BaseException], proxy: str | None) -> Phase:
    if _find(causes, *_httpx_classes("ProxyError")):
        return "proxy"
    if _find(causes, *_httpx_classes("ConnectError", "ConnectTimeout", "PoolTimeout")):
        return "tls" if _find(causes, ssl.SSLError) else "proxy" if proxy else "connect"
    return "send" if _find(causes, *_httpx_classes("WriteError", "WriteTimeout")) else "read"


def network_error(error: Exception, host: str, proxy: str | None) -> ProviderError:
    """The error for what a transport raised. An SDK's exception has httpx's as its cause."""
    causes = chain_of(error)
    if _find(causes, *_httpx_classes("DecodingError")):
        return ResponseInvalid(f"The reply cannot be decompressed: {error}", request_sent=True)
    phase = _phase(causes, proxy)
    host = proxy if proxy and phase == "proxy" else host
    sent = phase in ("send", "read")
    if _find(causes, TimeoutError, *_httpx_classes("TimeoutException")):
        return ProviderTimeout(f"{host} timed out ({phase}).", phase=phase, request_sent=sent)
    reason = (phase == "tls" and _find(causes, ssl.SSLError)) or error
    message = f"The connection to {host} failed ({phase}): {str(reason) or type(reason).__name__}"
    if untrusted := _find(causes, ssl.SSLCertVerificationError):
        message += ". To trust another authority, name its certificate in SSL_CERT_FILE."
    failure = ProviderUnavailable(message, phase=phase, request_sent=sent)
    failure.retryable = untrusted is None
    return failure


def past_limit(message: str) -> ResponseInvalid:
    """The error for a reply that is past one of our limits, as it would be if asked for again."""
    error = ResponseInvalid(message)
    error.retryable = False
    return error
