"""Simulated input bills of agentloop and two peers, as they come and in their cheapest tuning."""

import argparse
import json
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from agentloop_batch.testing import BatchApis
from publish import SPEED_PAGE, replace_figures
from run import HERE, QUIET, install

from agentloop.testing import Received, Reply, ScriptedServer

sys.path.append(str(HERE / "bill"))
from jobs import ANSWER, JOBS
from provider import PROVIDERS

LIBRARIES = {"agentloop": "agentloop", "pydantic_ai": "pydantic-ai", "openai_agents": "Agents SDK"}
APIS = {"anthropic": "Anthropic's rules", "openai": "OpenAI's rules"}
BATCH_PRICE = 0.5


class Figures(NamedTuple):
    default: float
    tuned: float


Results = dict[tuple[str, str, str], Figures]
"""By library, API and job."""


def in_batches(provider: Any) -> Callable[[Received], Reply]:
    apis = BatchApis(provider)

    def answer(request: Received) -> Reply:
        for batch in apis.batches:  # pydantic-ai needs two fields that agentloop does not
            path = f"/v1/messages/batches/{batch.id}/results"
            batch.fields["results_url"] = f"http://{request.headers['host']}{path}"
            batch.fields["input_file_id"] = "input_0"
        return apis(request)

    return answer


def play(worker: Any, name: str, api: str, tuning: list[str]) -> float:
    """One job's bill in thousands of uncached tokens, or its seconds. Its work is checked."""
    job = JOBS[name]
    provider, in_batch = PROVIDERS[api](job), "batch" in job.needs
    with ScriptedServer(default=in_batches(provider) if in_batch else provider) as server:
        url = f"{server.url}/v1" if api == "openai" else server.url
        print(json.dumps([name, api, url, tuning]), file=worker.stdin, flush=True)
        line = worker.stdout.readline()
    if server.errors or not line:
        raise SystemExit(f"{name} failed on {api} with {tuning}: {server.errors}")
    done, turns = json.loads(line), job.conversations * job.turns
    calls = turns * sum(map(len, job.rounds))
    if done["answers"] != [ANSWER] * turns or len(provider.results_seen) != calls:
        raise SystemExit(f"{name} on {api} with {tuning} left some of its work undone.")
    return (
        done["seconds"] if job.seconds else provider.cost / 1000 * (BATCH_PRICE if in_batch else 1)
    )


def measure(library: str, python: Path | str, names: list[str]) -> Iterator[tuple[Any, Figures]]:
    command = [python, HERE / "bill/worker.py", f"with_{library}"]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory() as home,
        subprocess.Popen(command, env=QUIET | {"HOME": home}, cwd=home, **pipes) as worker,
    ):
        about = json.loads(worker.stdout.readline())
        for api, name in ((api, name) for api in APIS for name in names):
            if {api, *JOBS[name].needs} <= set(about["features"]):
                tunings = [[], *about["tunings"][name]]
                found = [play(worker, name, api, tuning) for tuning in tunings]
                told = [
                    f"{' + '.join(t) or 'default'} {f:.1f}"
                    for t, f in zip(tunings, found, strict=True)
                ]
                print(f"{library}, {api}, {name}: {', '.join(told)}", file=sys.stderr)
                yield (library, api, name), Figures(found[0], min(found))


def table(results: Results, api: str) -> str:
    libraries = [each for each in LIBRARIES if any(key[:2] == (each, api) for key in results)]
    heads = [head for each in libraries for head in (LIBRARIES[each], "tuned")]
    lines = [f"| {APIS[api]} | {' | '.join(heads)} |", "|---" + "|--:" * len(heads) + "|"]
    for name, job in JOBS.items():
        if any(key[2] == name for key in results):
            pairs = [results.get((each, api, name), (None, None)) for each in libraries]
            form = "{:.1f}" if job.seconds else "{:,.0f}"
            cells = ["" if each is None else form.format(each) for pair in pairs for each in pair]
            lines.append(f"| {job.title} | {' | '.join(cells)} |")
    return "\n".join(lines)


def misses(results: Results) -> Iterator[str]:
    """The ceilings that agentloop has passed, under Anthropic's rules."""
    ours = {key[2]: each for key, each in results.items() if key[:2] == ("agentloop", "anthropic")}
    ceilings = {
        "one-shot": ("default", 140),
        "batch": ("default", 70),
        "many-tools": ("tuned", 40),
        "slow-calls": ("tuned", 3.6),
    }
    if peer := results.get(("pydantic_ai", "anthropic", "long")):
        ceilings["long"] = "default", peer.tuned
    if "compaction" in ours:
        ceilings["new-servers"] = "default", 1.05 * ours["compaction"].default
    for name, (column, ceiling) in ceilings.items():
        if name in ours and (figure := getattr(ours[name], column)) > ceiling:
            yield f"{name}: {figure:.1f} is above its ceiling of {ceiling:.1f}."


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--only", choices=LIBRARIES, help="one library")
    parser.add_argument("--venvs", type=Path, default=Path.home() / ".cache/agentloop-bench/bill")
    parser.add_argument("--publish", action="store_true", help="update the speed page")
    args = parser.parse_args()
    if unknown := set(args.jobs) - JOBS.keys():
        parser.error(f"unknown jobs: {', '.join(sorted(unknown))}")
    if args.publish and (args.only or set(args.jobs) != JOBS.keys()):
        parser.error("--publish needs every job and every library")
    pins = tomllib.loads((HERE / "contenders.toml").read_text())["venvs"]
    results: Results = {}
    for library in [args.only] if args.only else LIBRARIES:
        python: Path | str = sys.executable
        if library != "agentloop":
            install(venv := args.venvs.resolve() / library, pins[library])
            python = venv / "bin/python"
        results.update(measure(library, python, args.jobs))
    print(
        tables := "\n\n".join(
            table(results, api) for api in APIS if api in {key[1] for key in results}
        )
    )
    if args.publish:
        replace_figures(SPEED_PAGE, "bills", tables)
    print(*(missed := list(misses(results))), sep="\n")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
