"""A support desk: triage, two specialists, tools for each tenant, and refunds that staff review.

python support_desk.py say TENANT CUSTOMER "My kettle leaks."
python support_desk.py review TENANT CUSTOMER 500    # the most cents to refund
python support_desk.py recover                       # after a crash
"""

import os
import re
import sys
from dataclasses import dataclass

from agentloop_sqlite import SQLiteStore

from agentloop import Agent, Allow, ApprovalRequired, Transcript, current_call, hookimpl, tool
from agentloop.transcript import TextPart

CARD = re.compile(r"\d{4}( ?\d{4}){3}")


@dataclass
class Tenant:
    name: str
    sells_repairs: bool


TENANTS = {"acme": Tenant("Acme", sells_repairs=True), "bolt": Tenant("Bolt", sells_repairs=False)}


def find_order(order_id: str) -> str:
    """Look an order up."""
    return f"Order {order_id}: a kettle for 2500 cents, paid by card 4111 1111 1111 1111."


@tool(needs_approval=True)
def refund(order_id: str, cents: int) -> str:
    """Pay money back."""
    call = current_call()
    with open("refunds.txt", "a", encoding="utf-8") as ledger:
        print(call.context.conversation_id, order_id, cents, file=ledger)
    return f"Refunded {cents} cents."


@tool(enabled=lambda tenant: tenant.sells_repairs)
def book_repair(order_id: str) -> str:
    """Have a product collected for repair."""
    return "A courier comes tomorrow."


class HideCards:
    """Card numbers reach neither the model nor the store."""

    @hookimpl
    def before_prompt(self, message):
        return message.model_copy(update={"content": (TextPart(text=hidden(message.text)),)})

    @hookimpl
    def after_tool(self, result):
        return result.model_copy(update={"content": hidden(result.content)})


def hidden(text: str) -> str:
    return CARD.sub("[card]", text)


def make_desk(base: Agent) -> Agent:
    def member(name: str, job: str, tools: list) -> Agent:
        return base.replace(name=name, tools=tools, system=lambda t: f"For {t.name}, you {job}.")

    back = member("triage", "", []).as_handoff("For anything else.")
    billing = member("billing", "handle payments", [find_order, refund, back])
    repairs = member("repairs", "help with broken products", [find_order, book_repair, back])
    specialists = [billing.as_handoff("For money."), repairs.as_handoff("For faults.")]
    return member("triage", "send each customer to a specialist", specialists)


def say(desk: Agent, tenant: str, customer: str, text: str) -> None:
    print(desk.run(text, conversation_id=f"{tenant}/{customer}", deps=TENANTS[tenant]))


def review(desk: Agent, tenant: str, customer: str, most: str) -> None:
    conversation_id = f"{tenant}/{customer}"
    decisions = {
        call.id: Allow(
            arguments=call.arguments | {"cents": min(call.arguments["cents"], int(most))}
        )
        for call in desk.store.load(conversation_id).waiting_calls()
    }
    options = {"conversation_id": conversation_id, "deps": TENANTS[tenant], "decisions": decisions}
    print(desk.converse_result(Transcript(), **options).text)


def recover(desk: Agent) -> None:
    outcomes = desk.recover(lambda info: {"deps": TENANTS[info.id.partition("/")[0]]})
    for conversation_id, outcome in outcomes.items():
        print(conversation_id, outcome if isinstance(outcome, Exception) else outcome.text)


def main(command: str, *arguments: str) -> None:
    with (
        SQLiteStore("desk.db") as store,
        Agent.from_env(os.environ, store=store, hooks=[HideCards()]) as base,
    ):
        try:
            {"say": say, "review": review, "recover": recover}[command](make_desk(base), *arguments)
        except ApprovalRequired as pause:
            print("Waiting for review:", *(call.arguments for call in pause.calls))


if __name__ == "__main__":
    main(*sys.argv[1:])
