"""Carries `send` and `cancel` through the database to the process that holds a claim.

No guard has seen a message while it travels, and a database keeps what it was given in logs and
backups. So a letter is sealed to a key that exists only in its reader's memory, and so is the
answer, since a guard's reason may quote the message.
"""

import json
import secrets
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from threading import Lock, Thread

from nacl.public import PrivateKey, PublicKey, SealedBox

from agentloop.errors import AgentLoopError, Blocked, ConfigurationError, RunEnded, StoreError
from agentloop.record import Json
from agentloop.store._protocols import LiveRun
from agentloop.store.database._backend import Backend, Holder, Mailbox
from agentloop.transcript import Message

FIRST_PAUSE_SECONDS, LONGEST_TIMEOUT_SECONDS = 0.005, 86_400
NO_LIVE_RUN = "No run of this conversation is live. Start a run with this message."


def random_id() -> int:
    """For a claim or a letter. It fits a signed 64-bit column, and serves as a file offset."""
    return 1 << 61 | secrets.randbits(61)


class Listener:
    """Reads the mail of all of a store's claims in one process, on one thread while it has any."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox, self._key = mailbox, PrivateKey.generate()
        self.address = bytes(self._key.public_key)
        self._runs: dict[int, Future[LiveRun | None]] = {}
        self._seen: set[int] = set()
        self._lock, self._is_polling = Lock(), False

    def expect(self, token: int) -> None:
        """Take letters for this claim. They wait until its run is connected."""
        with self._lock:
            self._runs[token] = Future()
            if not self._is_polling:
                Thread(target=self._poll, name="agentloop-mail", daemon=True).start()
                self._is_polling = True

    def connect(self, token: int, run: LiveRun) -> None:
        """Give the claim's letters to `run`."""
        if waiting := self._runs.get(token):
            waiting.set_result(run)

    def forget(self, token: int) -> None:
        """Turn the claim's letters away."""
        if (waiting := self._runs.pop(token, None)) and not waiting.done():
            waiting.set_result(None)

    def live_run(self, token: int) -> LiveRun | None:
        """The claim's run, if that is in this process and has begun."""
        waiting = self._runs.get(token)
        return waiting.result() if waiting and waiting.done() else None

    def _poll(self) -> None:
        while True:
            time.sleep(self._mailbox.poll_seconds)
            with self._lock:
                if not self._runs:
                    self._is_polling = False
                    return
            with suppress(StoreError):  # runs and senders report a failing database themselves
                self._collect()

    def _collect(self) -> None:
        if (waiting := self._mailbox.unanswered(self.address)) is None:
            return
        for letter_id in set(waiting) - self._seen:
            # Each gets a thread, so that one run's slow guard holds up no other run's mail.
            Thread(target=self._deliver, args=(letter_id,), daemon=True).start()
        self._seen = set(waiting)

    def _deliver(self, letter_id: int) -> None:
        with suppress(StoreError):  # the sender's timeout reports it
            if sealed := self._mailbox.read(letter_id, answered=False):
                letter = _unseal(sealed, self._key)
                sender = bytes.fromhex(letter["sender"])
                self._obey(
                    letter, lambda said: self._mailbox.answer(letter_id, _seal(said, sender))
                )

    def _obey(self, letter: Json, answer: Callable[[Json], None]) -> None:
        waiting = self._runs.get(letter["token"])
        run = waiting.result() if waiting else None
        if run is None:
            answer({"ended": NO_LIVE_RUN})
        elif letter["message"] is None:
            try:
                answer({})  # first, or the sender could find the claim gone and no answer
            finally:
                run.cancel()
        else:
            answer(_outcome_of_sending(run, letter["message"]))


def _outcome_of_sending(run: LiveRun, message: Json) -> Json:
    try:
        run.send(Message.model_validate(message))
    except Blocked as error:
        return {"blocked": str(error), "reason": error.reason}
    except RunEnded as error:
        return {"ended": str(error)}
    except Exception as error:
        cause = error if isinstance(error, AgentLoopError) else type(error).__name__
        return {"failed": f"The run could not take the message: {cause}"}
    return {}


def steer(
    backend: Backend,
    listener: Listener,
    conversation_id: str,
    message: Message | None,
    timeout_seconds: float,
) -> None:
    """Have the conversation's live run take a message, or with None have it cancel."""
    if not 0 < timeout_seconds <= LONGEST_TIMEOUT_SECONDS:
        raise ConfigurationError(
            f"timeout_seconds must be above 0 and at most a day, not {timeout_seconds}."
        )
    if (holder := backend.holder(conversation_id)) is None:
        raise RunEnded(NO_LIVE_RUN)
    if run := listener.live_run(holder.token):
        return run.cancel() if message is None else run.send(message)
    key, letter_id = PrivateKey.generate(), random_id()
    letter = {
        "token": holder.token,
        "sender": bytes(key.public_key).hex(),
        "message": message and message.model_dump(mode="json"),
    }
    try:
        sealed = _seal(letter, holder.address)
        backend.mailbox.post(letter_id, holder.address, sealed, 2 * timeout_seconds)
        answer = _await_answer(backend, conversation_id, holder, letter_id, timeout_seconds)
    finally:
        with suppress(StoreError):  # a later post removes it
            backend.mailbox.discard(letter_id)
    match _unseal(answer, key):
        case {"blocked": text, "reason": reason}:
            raise Blocked(text, reason)
        case {"ended": text}:
            raise RunEnded(text)
        case {"failed": text}:
            raise StoreError(text)


def _await_answer(
    backend: Backend, conversation_id: str, holder: Holder, letter_id: int, timeout_seconds: float
) -> bytes:
    give_up_at, pause = time.monotonic() + timeout_seconds, FIRST_PAUSE_SECONDS
    while time.monotonic() < give_up_at:
        time.sleep(pause)
        pause = min(2 * pause, backend.mailbox.poll_seconds / 2)
        # In this order, so that an answer which comes just before the run's end is not missed.
        is_live = backend.holder(conversation_id) == holder
        if answer := backend.mailbox.read(letter_id, answered=True):
            return answer
        if not is_live:
            raise RunEnded(NO_LIVE_RUN)
    raise StoreError(
        f"The run of {conversation_id!r} did not answer within {timeout_seconds:g} seconds, and "
        "may yet do as it was asked. A message that is sent again with the same id is added once."
    )


def _seal(content: Json, address: bytes) -> bytes:
    return SealedBox(PublicKey(address)).encrypt(json.dumps(content).encode())


def _unseal(sealed: bytes, key: PrivateKey) -> Json:
    content: Json = json.loads(SealedBox(key).decrypt(sealed))
    return content
