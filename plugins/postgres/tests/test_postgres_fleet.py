"""Three servers share one database, while they are killed and frozen and it is crashed."""

import random
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, closing
from itertools import cycle
from pathlib import Path

import pytest
from lossy_proxy import LossyProxy
from postgres_server import url_of
from scenes import results

from agentloop.transcript import OUTCOME_UNKNOWN

ROUNDS, LEASE_SECONDS = 3, 2  # as in the servers' program
WAVE = 50


class Fleet:
    """One server is connected directly, one through pgbouncer, and one loses answers."""

    def __init__(self, stack, urls, arguments):
        self._stack, self._urls, self._arguments = stack, urls, arguments
        self.servers = [self._start(url) for url in urls]

    def _start(self, url):
        command = [sys.executable, Path(__file__).with_name("fleet_server.py"), url]
        server = subprocess.Popen([*command, *self._arguments], stdout=subprocess.PIPE)
        self._stack.enter_context(server)
        self._stack.callback(server.kill)
        assert server.stdout.readline() == b"ready\n"
        return server

    def wait_until(self, condition):
        while not condition():
            assert [server.poll() for server in self.servers] == [None] * 3
            time.sleep(0.05)

    def kill(self, number):
        self.servers[number].kill()
        self.servers[number] = self._start(self._urls[number])

    def freeze(self, number):
        self.servers[number].send_signal(signal.SIGSTOP)
        time.sleep(1.5 * LEASE_SECONDS)
        self.servers[number].send_signal(signal.SIGCONT)


@pytest.mark.parametrize(
    "count",
    [
        pytest.param(300, marks=pytest.mark.postgres),
        pytest.param(1500, marks=[pytest.mark.soak, pytest.mark.timeout(900)]),
    ],
)
def test_every_conversation_finishes_and_no_call_runs_twice(
    postgres, pooler, store, schema, tmp_path, count
):
    def crash(_):
        postgres.stop()
        postgres.start()

    def lose_some(request):
        is_lost = b".append(" in request and chance.random() < 0.05
        faults["lost answer"] += is_lost
        return is_lost

    chance, faults, ledger = random.Random(7), Counter(), tmp_path / "ledger"
    names = [f"customer-{number}" for number in range(count)]
    for name in "customers", "ledger":
        (tmp_path / name).touch()
    with ExitStack() as stack:
        proxy = stack.enter_context(closing(LossyProxy(postgres.port)))
        proxy.on_answer = lose_some
        urls = [postgres.url, pooler.url, url_of(proxy.port)]
        fleet = Fleet(stack, urls, [schema, tmp_path])
        plan = cycle([fleet.kill, fleet.freeze, crash, fleet.kill])
        # Each fault strikes a new wave of conversations at work, however slow the machine is.
        for number, fault in zip(range(count // WAVE), plan, strict=False):
            (tmp_path / "next").write_text(" ".join(names[: (number + 1) * WAVE]))
            (tmp_path / "next").replace(tmp_path / "customers")
            target = len(ledger.read_text().split()) + WAVE
            fleet.wait_until(lambda target=target: len(ledger.read_text().split()) >= target)
            fault(number % 3)
            faults[fault.__name__] += 1
        fleet.wait_until(lambda: len(store.conversations(status="completed", limit=count)) == count)

    paid, unknown = Counter(ledger.read_text().split()), 0
    for name in names:
        transcript = store.load(name)
        assert transcript.messages[-1].text == f"Done with {name}."
        assert len(transcript.messages) == 2 * ROUNDS + 2
        for done, result in enumerate(results(transcript)):
            bill = f"{name}/{done}"
            assert (result.content, paid[bill]) == (bill, 1) or result.content == OUTCOME_UNKNOWN
            unknown += result.content == OUTCOME_UNKNOWN
    print(f"{dict(faults)}; {len(paid)} payments; {unknown} calls with an unknown outcome")
    assert set(paid.values()) == {1}
    assert set(+faults) == {"kill", "freeze", "crash", "lost answer"}
    assert unknown
