"""Keeps the leases of all of a process's claims from lapsing, with one thread and one statement."""

import time
from contextlib import suppress
from threading import Lock, Thread

from agentloop.errors import StoreError
from agentloop_postgres.database import Database

RENEWALS_IN_A_LEASE = 4

# A row that is locked is being written, which renews it too. Waiting for it could deadlock.
_RENEW = """
UPDATE {schema}.conversations SET renewed_at = now() WHERE number IN (
    SELECT number FROM {schema}.conversations
    JOIN unnest(%(tokens)s::bigint[], %(numbers)s::bigint[]) AS held (token, number)
    USING (token, number)
    FOR NO KEY UPDATE OF conversations SKIP LOCKED
) RETURNING (SELECT {schema}.up_since())
"""


class Leases:
    """One process's claims in one store. The thread runs while there are any."""

    def __init__(self, database: Database, seconds: float) -> None:
        self._database, self.seconds = database, seconds
        self._numbers: dict[int, int] = {}
        self._lock, self._is_renewing = Lock(), False

    def add(self, token: int, number: int) -> None:
        """Renew this claim on the conversation of this number, from now on."""
        with self._lock:
            self._numbers[token] = number
            if not self._is_renewing:
                Thread(target=self._renew, name="agentloop-leases", daemon=True).start()
                self._is_renewing = True

    def remove(self, token: int) -> None:
        """Renew it no more."""
        self._numbers.pop(token, None)

    def _renew(self) -> None:
        while True:
            time.sleep(self.seconds / RENEWALS_IN_A_LEASE)
            with self._lock:
                if not (held := self._numbers.copy()):
                    self._is_renewing = False
                    return
            with suppress(StoreError):  # a run learns at its next write if it has lost its claim
                self._database.run(_RENEW, {"tokens": [*held], "numbers": [*held.values()]})
