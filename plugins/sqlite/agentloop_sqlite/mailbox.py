"""The table of letters to live runs."""

import time

from agentloop_sqlite.database import Database


class SQLiteMailbox:
    """An `agentloop.store.database.Mailbox`."""

    poll_seconds = 0.05

    def __init__(self, database: Database) -> None:
        self._database, self._last_marker = database, b""

    def post(self, letter_id: int, address: bytes, body: bytes, keep_seconds: float) -> None:
        """Add a letter. Whoever sees the new marker must wait for this commit, and so finds it."""
        with self._database.transaction(write=True) as connection:
            connection.execute("DELETE FROM letters WHERE expires_at < ?", (time.time(),))
            connection.execute(
                "INSERT INTO letters (id, address, expires_at, body) VALUES (?, ?, ?, ?)",
                (letter_id, address, time.time() + keep_seconds, body),
            )
            self._database.locks.mail_marker(change=True)

    def unanswered(self, address: bytes) -> list[int] | None:
        """The letters that wait, if the marker has changed."""
        with self._database.as_store_errors():
            if (marker := self._database.locks.mail_marker()) == self._last_marker:
                return None
        with self._database.transaction(write=False) as connection:
            rows = connection.execute(
                "SELECT id FROM letters WHERE address = ? AND NOT answered", (address,)
            ).fetchall()
        self._last_marker = marker
        return [letter_id for (letter_id,) in rows]

    def read(self, letter_id: int, *, answered: bool) -> bytes | None:
        """The body of a letter or of its answer."""
        with self._database.transaction(write=False) as connection:
            row = connection.execute(
                "SELECT body FROM letters WHERE id = ? AND answered = ?", (letter_id, answered)
            ).fetchone()
        return bytes(row["body"]) if row else None

    def answer(self, letter_id: int, body: bytes) -> None:
        """Replace the body with the answer."""
        with self._database.transaction(write=True) as connection:
            connection.execute(
                "UPDATE letters SET answered = 1, body = ? WHERE id = ?", (body, letter_id)
            )

    def discard(self, letter_id: int) -> None:
        """Remove the letter."""
        with self._database.transaction(write=True) as connection:
            connection.execute("DELETE FROM letters WHERE id = ?", (letter_id,))
