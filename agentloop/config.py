"""Settings from a mapping of variables, and the client that they describe."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self
from urllib.parse import urlsplit

from agentloop import discovery
from agentloop.client import Client, as_client
from agentloop.errors import ConfigurationError, check_types
from agentloop.retry import Retrying
from agentloop.secret import Secret, credentials_in

__all__ = ["Settings", "build_client"]

_PADDING = " \t\r\n\ufeff\u200b\u00a0"
_QUOTES = ('""', "''", "\u201c\u201d", "\u2018\u2019")


class Environment(Mapping[str, str]):
    """Variables as they were meant: without padding or quotes, and unset if blank.

    Its repr shows none of them, so they stay out of tracebacks that list locals.
    """

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._values: dict[str, str] = {}
        for name, value in variables.items():
            text = "" if value is None else str(value).strip(_PADDING)
            if text[:1] + text[1:][-1:] in _QUOTES:
                text = text[1:-1].strip(_PADDING)
            if text:
                self._values[name.strip(_PADDING)] = text

    def __getitem__(self, name: str) -> str:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


@dataclass(frozen=True)
class Settings:
    """What a provider's factory is given. Its methods read `env`, and name a bad variable.

    Attributes:
        model: The model that the caller named, which outranks the provider's own variable.
        timeout_seconds: How long a provider may stay silent.
        retry_wait_seconds: The wait before the first retry.
        http_client: An httpx client, or a vendor SDK's client, to send through. It is never closed.
    """

    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    provider: str | None = None
    model: str | None = None
    max_attempts: int = 3
    timeout_seconds: float = 600.0
    retry_wait_seconds: float = 1.0
    http_client: object = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.env, Environment):
            check_types(env=(self.env, Mapping))
            object.__setattr__(self, "env", Environment(self.env))

    @classmethod
    def from_env(
        cls, env: Mapping[str, str], *, model: str | None = None, http_client: object = None
    ) -> Self:
        """Read `env`, and nothing else. `model` is "provider" or "provider:model"."""
        bare = cls(env, http_client=http_client)
        del env
        provider, _, name = (model or bare.env.get("LLM_PROVIDER", "")).partition(":")
        attempts = bare.number("LLM_MAX_ATTEMPTS", cls.max_attempts)
        if attempts != int(attempts):
            raise ConfigurationError(f"LLM_MAX_ATTEMPTS must be a whole number, not {attempts}.")
        return replace(
            bare,
            provider=provider.strip().lower() or None,
            model=name.strip() or None,
            max_attempts=int(attempts),
            timeout_seconds=bare.number("LLM_TIMEOUT_SECONDS", cls.timeout_seconds),
            retry_wait_seconds=bare.number("LLM_RETRY_WAIT_SECONDS", cls.retry_wait_seconds),
        )

    def require(self, name: str, default: str | None = None) -> str:
        """A variable that must be set, unless it has a default."""
        if (value := self.env.get(name, default)) is None:
            raise ConfigurationError(f"Set {name} to use the provider {self.provider}.")
        return value

    def secret(self, name: str) -> Secret:
        """A credential that must be set."""
        secret = Secret(self.require(name).removeprefix("Bearer ").strip())
        if not (secret.isascii() and secret.isprintable()) or " " in secret:
            raise ConfigurationError(
                f"{name} holds a space, line break or non-ASCII character: copy the key again."
            )
        return secret

    def number(self, name: str, default: float) -> float:
        """A number above zero."""
        try:
            value = float(self.env.get(name, default))
        except ValueError:
            value = math.nan
        if not 0 < value < math.inf:
            raise ConfigurationError(f"{name} must be a number above 0, not {self.env[name]!r}.")
        return value

    def choice(self, name: str, options: Collection[str], default: str) -> str:
        """One of some lower-case words, in any case."""
        if (value := self.env.get(name, default).lower()) not in options:
            raise ConfigurationError(f"{name} must be {' or '.join(options)}, not {value!r}.")
        return value

    def url(self, name: str, default: str | None = None) -> str:
        """An http or https URL, without a final slash."""
        if "@" in self.require(name, default).partition("//")[2].partition("/")[0]:
            raise ConfigurationError(f"{name} holds a user name or password: set a key instead.")
        try:
            parts = urlsplit(self.require(name, default))
            if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
                if " " not in parts.netloc + parts.path:
                    return parts._replace(path=parts.path.rstrip("/"), fragment="").geturl()
        except ValueError:
            pass
        raise ConfigurationError(f"{name} must be a URL that starts with https:// or http://.")


def build_client(settings: Settings) -> Client:
    """The client that `settings` describe, with retries. Close it when you are done."""
    check_types(settings=(settings, Settings))
    name = settings.provider or _provider_with_key(settings.env)
    factory = discovery.load("providers", name)
    client = as_client(factory(replace(settings, provider=name.partition("@")[0].strip())))
    if isinstance(client, Retrying):
        return client
    return Retrying(client, settings.max_attempts, settings.retry_wait_seconds)


def _provider_with_key(env: Mapping[str, str]) -> str:
    names = list(dict.fromkeys(entry.name for entry in discovery.installed("providers")))
    keyed = [name for name in names if _has_key(name, env)]
    if len(keyed) == 1:
        return keyed[0]
    if keyed:
        raise ConfigurationError(
            f"Keys are set for {' and '.join(keyed)}. Set LLM_PROVIDER to the one to use."
        )
    if not names:
        raise ConfigurationError(f"No provider is installed. {discovery.INSTALL_HINT}")
    raise ConfigurationError(
        "No provider is chosen. Set one provider's key, in a variable named <PROVIDER>_API_KEY, "
        f"or set LLM_PROVIDER to one of: {', '.join(names)}."
    )


def _has_key(name: str, env: Mapping[str, str]) -> bool:
    """A provider is imported only if some variable looks like its credential."""
    prefix = name.upper().replace("-", "_")
    if not any(credentials_in({v: env[v] for v in env if v.startswith(f"{prefix}_")})):
        return False
    try:
        info = getattr(discovery.load("providers", name), "info", None)
    except ConfigurationError:
        return True  # choosing it tells the user why it cannot be loaded
    return (info.key if info else f"{prefix}_API_KEY") in env
