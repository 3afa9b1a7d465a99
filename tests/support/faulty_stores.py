"""Stores with a planted fault. They are here so that a spawned process can import them."""

import time
from contextlib import suppress
from threading import Thread

from agentloop_sqlite import SQLiteStore

from agentloop.errors import AgentLoopError, ConversationBusy, RunEnded
from agentloop.transcript import CallState, Charge, Message, Note


class FaultyClaim:
    def __init__(self, claim, append):
        self.claim, self.transcript, self.listen = claim, claim.transcript, claim.listen
        self.append, self.release = append, claim.release


class Rewriting(SQLiteStore):
    """Passes each append through `write`."""

    def claim(self, context):
        claim = super().claim(context)
        return FaultyClaim(claim, lambda entries: self.write(claim, entries))


class DropsNotes(Rewriting):
    def write(self, claim, entries):
        claim.append([entry for entry in entries if not isinstance(entry, Note)])


class DropsCharges(Rewriting):
    def write(self, claim, entries):
        claim.append([entry for entry in entries if not isinstance(entry, Charge)])


class DropsPauses(Rewriting):
    def write(self, claim, entries):
        claim.append([entry for entry in entries if not isinstance(entry, CallState)])


class WritesOneByOne(Rewriting):
    def write(self, claim, entries):
        for entry in entries:
            claim.append([entry])


class WritesLater(Rewriting):
    def write(self, claim, entries):
        def later():
            time.sleep(20)
            claim.append(entries)

        Thread(target=later, daemon=True).start()


class HidesALostClaim(Rewriting):
    def write(self, claim, entries):
        with suppress(ConversationBusy):
            claim.append(entries)


class IgnoresCase(SQLiteStore):
    def claim(self, context):
        lower = {"conversation_id": context.conversation_id.lower()}
        return super().claim(context.model_copy(update=lower))


class TakesOverLiveClaims(SQLiteStore):
    def __init__(self, path):
        super().__init__(path)
        self._backend._database.locks.is_alive = lambda token: False


class SharesClaims(TakesOverLiveClaims):
    """It has no fence either: a claim that was lost is taken back for the write."""

    def claim(self, context):
        def append(entries):
            with suppress(ConversationBusy):
                return faulty.claim.append(entries)
            faulty.claim = SQLiteStore.claim(self, context)
            return append(entries)

        def release(summary):
            with suppress(ConversationBusy):
                faulty.claim.release(summary)

        faulty = FaultyClaim(super().claim(context), append)
        faulty.release = release
        return faulty


class NeverLapses(SQLiteStore):
    def __init__(self, path):
        super().__init__(path)
        alive = self._backend._is_alive = lambda token: token is not None
        self._backend._database.locks.is_alive = alive


class ReversesSummaries(SQLiteStore):
    def summaries(self, conversation_id):
        return super().summaries(conversation_id)[::-1]


class RepeatsAnEntry(SQLiteStore):
    def entries(self, conversation_id, *, after=0):
        return super().entries(conversation_id, after=max(after - 1, 0))


class IgnoresCorrelation(SQLiteStore):
    def conversations(self, *, correlation_id=None, **filters):
        return super().conversations(**filters)


class IgnoresThePrefix(SQLiteStore):
    def conversations(self, *, id_prefix=None, **filters):
        return super().conversations(**filters)


class ListsTheFirstModel(SQLiteStore):
    def info(self, conversation_id):
        first = self.load(conversation_id).charges[0]
        return super().info(conversation_id).model_copy(update={"model": first.model})


class IgnoresBefore(SQLiteStore):
    def conversations(self, *, before=None, **filters):
        return super().conversations(**filters)


class ContainsAll(SQLiteStore):
    def __contains__(self, conversation_id):
        return True


class ListsTheLastSummary(SQLiteStore):
    def info(self, conversation_id):
        last = self.summaries(conversation_id)[-1]
        return super().info(conversation_id).model_copy(update={"agent_name": last.agent_name})


class DeletesTheParentAlone(SQLiteStore):
    def delete(self, conversation_id):
        with self._backend._database.transaction(write=True) as connection:
            connection.execute("DELETE FROM conversations WHERE id = ?", (conversation_id,))


class HidesRefusals(SQLiteStore):
    def send(self, conversation_id, prompt):
        with suppress(AgentLoopError):
            return super().send(conversation_id, prompt)
        return Message.from_prompt(prompt).id


class SendsNothing(SQLiteStore):
    def send(self, conversation_id, prompt):
        if self.info(conversation_id).status != "running":
            raise RunEnded
        return "sent"
