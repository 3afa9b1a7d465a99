"""Compares one run's medians with our floors, and draws the README's chart."""

from itertools import product
from pathlib import Path
from typing import Any

APIS = {"chat": "", "responses": "-responses", "anthropic": "-anthropic"}
TITLES = {
    "tools": "A model call and a tool (ms)",
    "long": "200 rounds (ms)",
    "stream": "A streamed chunk (µs)",
    "drip": "A chunk on its own (µs)",
    "concurrent": "500 conversations (ms)",
    "cold": "Cold start (ms)",
}


# The least ratio of the best full peer's CPU to ours. `drip` has none.
FLOORS = {"tools": 2.5, "long": 8, "stream": 4, "concurrent": 2, "cold": 3.5}
UNITS = {"stream": "µs", "drip": "µs"}


def cpu(row: dict[str, float]) -> float:
    return next(iter(row.values()))


def peers(medians: dict[str, Any], api: str) -> dict[str, float]:
    def api_of(label: str) -> str:
        return next((name for name in APIS if f"-{name}/" in label), "chat")

    return {k: cpu(row) for k, row in medians.items() if k.startswith("peer-") and api_of(k) == api}


def ratios(workloads: dict[str, Any]) -> tuple[str, bool]:
    """The table of docs/speed.md, and whether every floor in it is met."""
    lines = [
        "| Workload | API | Mode | Ours | Best full peer | Ratio | Floor | Against the reference |",
        "|---|---|---|--:|---|--:|--:|--:|",
    ]
    all_met = True
    for workload, (api, suffix), mode in product(TITLES, APIS.items(), ("sync", "async")):
        medians = workloads.get(workload, {}).get("medians", {})
        ours, rivals = medians.get(f"agentloop{suffix}/{mode}"), peers(medians, api)
        reference = rivals.pop(f"peer-reference{suffix}/sync", None)
        if not (ours and rivals):
            continue
        best, unit = min(rivals, key=rivals.__getitem__), UNITS.get(workload, "ms")
        ratio, floor = rivals[best] / cpu(ours), FLOORS.get(workload, 0)
        all_met &= ratio >= floor
        cells = [
            f"`{workload}`",
            api,
            mode,
            f"{number(cpu(ours))} {unit}",
            f"{best.removeprefix('peer-').replace(suffix, '')}, {number(rivals[best])} {unit}",
            f"{ratio:.1f}x",
            f"{floor:g}x{', missed' * (ratio < floor)}" if floor else "",
            f"{reference / cpu(ours):.2f}x" if reference else "",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines), all_met


def bare_loops(workloads: dict[str, Any]) -> str:
    """The table of docs/speed.md that shows how much of our time is httpx's."""
    lines = [
        "| Workload | Mode | On a socket | On httpx | Ours | On httpx, as a share of ours |",
        "|---|---|--:|--:|--:|--:|",
    ]
    for workload, mode in product(TITLES, ("sync", "async")):
        medians = workloads.get(workload, {}).get("medians", {})
        labels = [f"{name}/{mode}" for name in ("floor-socket", "floor-httpx", "agentloop")]
        if all(label in medians for label in labels):
            values, unit = [cpu(medians[label]) for label in labels], UNITS.get(workload, "ms")
            cells = " | ".join(f"{number(value)} {unit}" for value in values)
            lines.append(f"| `{workload}` | {mode} | {cells} | {values[1] / values[2]:.0%} |")
    return "\n".join(lines)


def transports(workloads: dict[str, Any]) -> str:
    """The table of docs/speed.md that sets the default transport beside aiohttp."""
    medians = workloads.get("concurrent", {}).get("medians", {})
    lines = ["| 500 conversations, async | CPU | Wall time | Memory |", "|---|--:|--:|--:|"]
    for name, label in (("Default", "agentloop/async"), ("aiohttp", "agentloop-aiohttp/async")):
        if row := medians.get(label):
            cells = f"{row['cpu_ms']:.0f} ms | {row['wall_ms']:.0f} ms | {row['rss_mb']:.0f} MB"
            lines.append(f"| {name} | {cells} |")
    return "\n".join(lines)


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def chart(workloads: dict[str, Any], path: Path) -> None:
    """A panel for each workload on Chat Completions, with each library in its better mode."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.6), layout="constrained")
    figure.suptitle("Client CPU, lower is better", fontweight="bold")
    for axes, (workload, title) in zip(figure.subplots(2, 3).flat, TITLES.items(), strict=True):
        medians = workloads[workload]["medians"]
        ours = {k: cpu(row) for k, row in medians.items() if k.startswith("agentloop/")}
        best: dict[str, float] = {}
        for label, value in sorted((ours | peers(medians, "chat")).items(), key=lambda p: p[1]):
            name = label.partition("/")[0].removeprefix("peer-")
            best.setdefault(name.replace("reference", "based-models"), value)
        colours = ["#1f6feb" if name == "agentloop" else "#b6bec8" for name in best]
        bars = axes.barh(list(best), list(best.values()), color=colours)
        axes.bar_label(bars, fmt=lambda v: f"{v:,.0f}" if v >= 10 else f"{v:.2g}", padding=3)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], xlim=(0, 1.25 * max(best.values())))
        axes.invert_yaxis()
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
