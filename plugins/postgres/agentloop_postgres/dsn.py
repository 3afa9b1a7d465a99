"""Reads a connection string, and keeps its password out of what we say."""

import re
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from agentloop.errors import ConfigurationError

# Without these, a server that vanishes from the network is waited for until TCP gives up.
DEFAULTS = {
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "tcp_user_timeout": 20_000,
    "fallback_application_name": "agentloop",
}
# libpq would take the rest of a password with a bare "@" or "/" for the host or the database's
# name, which it then looks up and quotes.
_STRAY_AT_SIGN = re.compile(r"\w+://(?:[^/@]*@[^/?]*@|[^/]*/[^?]*@)")


class Dsn:
    """Where the database is.

    Attributes:
        parameters: For `psycopg.connect`.
        location: The same as a URL, without the user and the password.
    """

    def __init__(self, text: str) -> None:
        given = None
        with suppress(psycopg.Error, UnicodeError):  # these quote the text
            given = conninfo_to_dict(text)
        if given is None or _STRAY_AT_SIGN.match(text):
            raise ConfigurationError(
                "The PostgreSQL connection string is not valid. Write it as "
                "postgresql://user:password@host:port/database, with any @, /, % or space in the "
                "password percent-encoded."
            )
        self.parameters: dict[str, Any] = {**DEFAULTS, **given, "client_encoding": "utf8"}
        self._secrets = [str(given[key]) for key in ("password", "sslpassword") if given.get(key)]
        port = f":{given['port']}" if "port" in given else ""
        self.location = f"postgresql://{given.get('host', '')}{port}/{given.get('dbname', '')}"

    def describe(self, error: psycopg.Error) -> str:
        """The error's main message. Its details can quote a conversation, so they are left out."""
        text = " ".join((error.diag.message_primary or str(error)).split())
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text
