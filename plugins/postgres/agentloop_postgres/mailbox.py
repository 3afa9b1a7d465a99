"""The table of letters to live runs. It is polled, because LISTEN does not pass a pooler."""

from datetime import timedelta

from agentloop_postgres.database import Database

_POST = """
WITH expired AS (DELETE FROM {schema}.letters WHERE expires_at < now())
INSERT INTO {schema}.letters (id, address, expires_at, body)
VALUES (%(id)s, %(address)s, now() + %(keep)s, %(body)s) ON CONFLICT DO NOTHING
"""
_UNANSWERED = "SELECT id FROM {schema}.letters WHERE address = %(address)s AND NOT answered"
_READ = "SELECT body FROM {schema}.letters WHERE id = %(id)s AND answered = %(answered)s"
_ANSWER = "UPDATE {schema}.letters SET answered = true, body = %(body)s WHERE id = %(id)s"
_DISCARD = "DELETE FROM {schema}.letters WHERE id = %(id)s"


class PostgresMailbox:
    """An `agentloop.store.database.Mailbox`."""

    poll_seconds = 0.1

    def __init__(self, database: Database) -> None:
        self._run = database.run

    def post(self, letter_id: int, address: bytes, body: bytes, keep_seconds: float) -> None:
        """Add a letter."""
        keep = timedelta(seconds=keep_seconds)
        self._run(_POST, {"id": letter_id, "address": address, "keep": keep, "body": body})

    def unanswered(self, address: bytes) -> list[int]:
        """The letters that wait."""
        return [row["id"] for row in self._run(_UNANSWERED, {"address": address})]

    def read(self, letter_id: int, *, answered: bool) -> bytes | None:
        """The body of a letter or of its answer."""
        rows = self._run(_READ, {"id": letter_id, "answered": answered})
        return bytes(rows[0]["body"]) if rows else None

    def answer(self, letter_id: int, body: bytes) -> None:
        """Replace the body with the answer."""
        self._run(_ANSWER, {"id": letter_id, "body": body})

    def discard(self, letter_id: int) -> None:
        """Remove the letter, unless that means waiting for the database."""
        self._run(_DISCARD, {"id": letter_id}, retry=False)
