"""A coding agent for the current folder. It runs the model's shell commands: use it in a sandbox.

    python coding_agent.py "Make the tests pass."
    python coding_agent.py                          # goes on, as after a crash

A line that you type while it works steers it.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from agentloop_sqlite import SQLiteStore

from agentloop import Agent, Compaction, SpendLimit, Transcript, current_call, events, tool
from agentloop.errors import RunEnded


@tool(read_only=True)
def read_file(path: str) -> str:
    """Read a text file."""
    return Path(path).read_text(encoding="utf-8")


@tool(parallel_safe=False, timeout_seconds=300)
def shell(command: str) -> str:
    """Run a shell command, and get its output."""
    call, lines = current_call(), []
    process = subprocess.Popen(  # noqa: S602
        command,
        shell=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        process_group=0,  # so that the shell's children can be killed with it
    )
    # Not a daemon, so that Python waits for it after Ctrl-C.
    threading.Thread(target=kill_if_cancelled, args=(process, call), daemon=False).start()
    with process:
        for line in process.stdout:
            lines.append(line)
            call.emit(line)
    return f"{''.join(lines)}[exit {process.returncode}]"


def kill_if_cancelled(process: subprocess.Popen, call) -> None:
    while process.returncode is None and not call.cancelled:
        time.sleep(0.1)
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def make_agent(base: Agent, store: SQLiteStore) -> Agent:
    tester = base.replace(name="tester", tools=[shell, read_file], system="You run tests.")
    window = int(os.environ.get("CONTEXT_TOKENS", 100_000))
    return base.replace(
        name="coder",
        system="You change code. Have the tester check your work.",
        tools=[read_file, shell, tester.as_tool("Runs the tests, and reports what failed.")],
        hooks=[Compaction(window, summariser=base)],
        spend_limit=SpendLimit(tokens=2_000_000, per="conversation"),
        deadline_seconds=3600,
        store=store,
    )


def show(event: events.Event, indent: str = "") -> None:
    match event:
        case events.SubAgentEvent():
            show(event.event, indent + "    ")
        case events.ToolStarted():
            print(f"{indent}> {event.call.tool_name}", flush=True)
        case events.ToolProgress():
            print(f"{indent}| {event.data.rstrip()!r}", flush=True)
        case events.Compacted():
            print(f"{indent}[compacted]", flush=True)


def steer(stream) -> None:
    with suppress(RunEnded), open(0, closefd=False) as typed:
        for line in filter(str.strip, typed):
            stream.send(line.strip())
            print("[sent]", flush=True)


def main(prompt: str | None = None) -> None:
    with SQLiteStore(".coder.db") as store, Agent.from_env(os.environ) as base:
        agent = make_agent(base, store)
        with agent.stream(prompt or Transcript(), conversation_id="work") as stream:
            threading.Thread(target=steer, args=(stream,), daemon=True).start()
            for event in stream:
                show(event)
        print(stream.result.text, f"[{stream.transcript.usage.total_tokens} tokens in all]")


if __name__ == "__main__":
    main(*sys.argv[1:])
