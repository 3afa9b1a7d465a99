"""Writes a run's figures into the README and docs/speed.md, between their `figures` marks.

python publish.py RESULTS.json      # as written by `run.py --json`
"""

import json
import re
import sys
import textwrap
from pathlib import Path
from typing import Any

from report import TITLES, bare_loops, chart, cpu, peers, ratios, transports

ROOT = Path(__file__).resolve().parents[2]
SPEED_PAGE = ROOT / "docs/speed.md"


def replace_figures(page: Path, name: str, text: str) -> None:
    marked = rf"(<!-- figures: {name} -->\n).*?(<!-- end of figures -->)"
    old = page.read_text(encoding="utf-8")
    new, found = re.subn(marked, lambda m: f"{m[1]}\n{text}\n\n{m[2]}", old, flags=re.DOTALL)
    if found != 1:
        raise SystemExit(f"{page.name} must have one place for the figures '{name}'.")
    page.write_text(new, encoding="utf-8")


def headline(workloads: dict[str, Any]) -> str:
    """The README's paragraph: Chat Completions, with each library in its better mode."""

    def ours(workload: str) -> dict[str, float]:
        medians = workloads[workload]["medians"]
        return min((medians[f"agentloop/{mode}"] for mode in ("sync", "async")), key=cpu)

    def ratio(workload: str) -> float:
        rivals = peers(workloads[workload]["medians"], "chat")
        rivals.pop("peer-reference/sync", None)
        return min(rivals.values()) / cpu(ours(workload))

    found, many = [ratio(workload) for workload in TITLES], ours("concurrent")
    return textwrap.fill(
        f"A model call with a tool costs {cpu(ours('tools')):.1f} ms of CPU, and 500 conversations "
        f"at once take {cpu(many) / 1e3:.1f} s of CPU and {many['rss_mb']:.0f} MB. On six "
        "workloads, the best of agno, strands, LangChain, the OpenAI Agents SDK and pydantic-ai "
        f"uses {min(found):.1f} to {max(found):.1f} times as much CPU.",
        width=110,
    )


def method(report: dict[str, Any]) -> str:
    """The command, the machine and the number of samples."""
    counts = {
        name: [len(runs) for runs in report["workloads"][name]["samples"].values()]
        for name in TITLES
    }
    lines = [
        f"These figures are from `tox -e bench{' -- --short' * report['short']}`, on "
        f"{report['machine']}, with Python {report['python'].split()[0]}.\n",
        f"| Samples | {' | '.join(f'`{name}`' for name in counts)} |",
        "|---" + "|--:" * len(counts) + "|",
        f"| for a narrow ratio | {' | '.join(str(max(each)) for each in counts.values())} |",
        f"| for the others | {' | '.join(str(min(each)) for each in counts.values())} |",
    ]
    return "\n".join(lines)


def publish(report: dict[str, Any]) -> None:
    workloads = report["workloads"]
    failures = [*report["failed_check"], *(k for run in workloads.values() for k in run["errors"])]
    # Without its best peer, a ratio would flatter us.
    if missing := [*failures, *(TITLES.keys() - workloads.keys())]:
        raise SystemExit(f"Nothing was published, because the run lacks {', '.join(missing)}.")
    replace_figures(ROOT / "README.md", "headline", headline(workloads))
    replace_figures(SPEED_PAGE, "peers", ratios(workloads)[0])
    replace_figures(SPEED_PAGE, "bare loops", bare_loops(workloads))
    replace_figures(SPEED_PAGE, "method", method(report))
    replace_figures(SPEED_PAGE, "transports", transports(workloads))
    chart(workloads, ROOT / "docs/images/speed.png")


if __name__ == "__main__":
    publish(json.loads(Path(sys.argv[1]).read_text()))
