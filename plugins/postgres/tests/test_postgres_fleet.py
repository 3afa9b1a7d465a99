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
        is_lost = b".entries SELECT" in request and chance.random() < 0.05
        faults["lost answer"] += is_lost
        return is_lost

    chance, faults, ledger = random.Random(7), Counter(), tmp_path / "ledger"
    with ExitStack() as stack:
        proxy = stack.enter_context(closing(LossyProxy(postgres.port)))
        proxy.on_answer = lose_some
        urls = [postgres.url, pooler.url, url_of(proxy.port)]
        fleet = Fleet(stack, urls, [schema, str(count), ledger])
        plan = cycle([fleet.kill, fleet.freeze, crash, fleet.kill])
        # Each kind of fault comes to each server in turn, while there is work left.
        for number, fault in enumerate(plan):
            done = len(store.conversations(status="completed", limit=count))
            if done > 0.9 * count:
                break
            assert [server.poll() for server in fleet.servers] == [None] * 3
            fault(number % 3)
            faults[fault.__name__] += 1
            time.sleep(0.3)
        while len(store.conversations(status="completed", limit=count)) < count:
            time.sleep(0.2)

    paid, unknown = Counter(ledger.read_text().split()), 0
    for name in (f"customer-{number}" for number in range(count)):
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
