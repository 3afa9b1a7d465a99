"""The saved conversations, and the options that each was last run with.

Options name code to run, so they are kept in the user's own data folder and never in the store:
opening or resuming someone else's store runs nothing that its author chose.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Self
from urllib.parse import parse_qsl, quote, urlencode

import click
from platformdirs import user_data_path

from agentloop.errors import ConfigurationError
from agentloop.store import ConversationInfo, open_store
from agentloop.store.database import DatabaseStore
from agentloop_console.options import AgentOptions

PAGE_SIZE = 1000
_URL = re.compile(
    r"(?P<scheme>[\w+.-]+://)(?:(?P<user>[^:@/?]*)(?::[^@/?]*)?@)?"
    r"(?P<place>[^@?]*)(?:\?(?P<query>[^@]*))?"
)
_SECRET_SETTING = re.compile("pass|secret|token|key|auth", re.IGNORECASE)


def data_folder() -> Path:
    """`AGENTLOOP_HOME`, or else the place that this system has for a user's data."""
    home = os.environ.get("AGENTLOOP_HOME", "").strip()
    return Path(home).expanduser().absolute() if home else user_data_path("agentloop", False)


def _without_password(url: str) -> str | None:
    """A URL with its user and settings, which a store's location lacks. None for anything else."""
    if not (found := _URL.fullmatch(url)) or url.lower().startswith("sqlite:"):
        return None
    settings = parse_qsl(found["query"] or "")
    public = [(name, value) for name, value in settings if not _SECRET_SETTING.search(name)]
    user = f"{found['user']}@" if found["user"] else ""
    query = f"?{urlencode(public, quote_via=quote)}" if public else ""
    return f"{found['scheme']}{user}{found['place']}{query}"


class Archive:
    """The store at a path or URL, or else the user's own. Use it in `with`.

    Attributes:
        location: That of the store, without any password. None for the user's own.
        option: The value of --store that opens it again, without any password.
    """

    def __init__(self, path_or_url: str | None) -> None:
        self._home = data_folder()
        own = os.path.realpath(self._home / "conversations.db")
        self.store = open_store(path_or_url or own)
        if not isinstance(self.store, DatabaseStore):
            raise ConfigurationError(
                f"The command lists and loads conversations, which {type(self.store).__name__} "
                "cannot: it must be an agentloop.store.database.DatabaseStore."
            )
        self.location = None if self.store.location == own else self.store.location
        self.option = self.location and (_without_password(path_or_url or "") or self.location)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.store.close()

    def all_conversations(self) -> Iterator[ConversationInfo]:
        """Every conversation, newest first."""
        before = None
        while page := self.store.conversations(limit=PAGE_SIZE, before=before):
            yield from page
            before = page[-1]

    def find(self, name: str) -> ConversationInfo:
        """The conversation with this id, or whose id starts so; or for "last", the latest used."""
        name, matches = name.strip(), []
        if name in self.store:
            return self.store.info(name)
        for each in self.all_conversations():
            if name == "last" or (name and each.id.startswith(name)):
                matches.append(each)
        if not matches:
            raise ConfigurationError(
                f"No conversation {name!r} is saved in {self.store.location}: see agentloop runs."
            )
        if len(matches) > 1 and name != "last":
            ids = ", ".join(each.id for each in matches[:5])
            raise ConfigurationError(f"Several ids start with {name!r} ({ids}): give more of it.")
        return max(matches, key=lambda each: each.updated_at)

    def load_options(self, conversation_id: str) -> AgentOptions | None:
        """The options that this user last ran the conversation with, if any."""
        file = self._options_file(conversation_id)
        try:
            return AgentOptions.model_validate(json.loads(file.read_bytes()))
        except FileNotFoundError:
            return None
        except ValueError:
            raise ConfigurationError(
                f"The saved options in {file} are damaged, or from a newer agentloop. "
                "Give --fresh, and the options again."
            ) from None

    def save_options(self, conversation_id: str, options: AgentOptions) -> None:
        """Save options, whole or not at all, for this user's eyes only."""
        file = self._options_file(conversation_id)
        for folder in (self._home, file.parent):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with click.open_file(str(file), "w", atomic=True) as saved:
            json.dump(options.model_dump(exclude_defaults=True), saved)

    def delete(self, conversation_id: str) -> None:
        """Erase a conversation and its options."""
        self.store.delete(conversation_id)
        self._options_file(conversation_id).unlink(missing_ok=True)

    def _options_file(self, conversation_id: str) -> Path:
        key = json.dumps([self.location, conversation_id]).encode()
        return self._home / "setups" / f"{hashlib.sha256(key).hexdigest()[:32]}.json"
