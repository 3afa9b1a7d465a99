"""Compares one run's medians with our targets, and draws the README's chart."""

from pathlib import Path
from typing import Any, NamedTuple

APIS = {"chat": "", "responses": "-responses", "anthropic": "-anthropic"}
TITLES = {
    "tools": "A model call and a tool (ms)",
    "long": "200 rounds (ms)",
    "stream": "A streamed chunk (µs)",
    "drip": "A chunk on its own (µs)",
    "concurrent": "500 conversations (ms)",
    "cold": "Cold start (ms)",
}


class Target(NamedTuple):
    """The least ratio of a peer's CPU to ours. `same_mode` compares async with async alone."""

    workload: str
    mode: str
    best: float
    best_full: float = 0
    same_mode: bool = False
    megabytes: float = float("inf")


TARGETS = [
    Target("tools", "sync", 1.25, 4),
    Target("tools", "async", 2.5, 4, same_mode=True),
    Target("long", "sync", 3, 10),
    Target("long", "async", 3, 10),
    Target("stream", "sync", 2.5),
    Target("stream", "async", 2.5),
    Target("drip", "sync", 2),
    Target("drip", "async", 1.3, same_mode=True),
    Target("concurrent", "sync", 1),
    Target("concurrent", "async", 3, megabytes=80),
    Target("cold", "sync", 1.1, 4, megabytes=45),
    Target("cold", "async", 1.1, same_mode=True, megabytes=45),
]


def cpu(row: dict[str, float]) -> float:
    return next(iter(row.values()))


def peers(medians: dict[str, Any], api: str) -> dict[str, float]:
    def api_of(label: str) -> str:
        return next((name for name in APIS if f"-{name}/" in label), "chat")

    return {k: cpu(row) for k, row in medians.items() if k.startswith("peer-") and api_of(k) == api}


def ratios(workloads: dict[str, Any]) -> tuple[str, bool]:
    """A Markdown table, and whether every target in it is met."""
    lines = ["| workload | mode | API | ours | MB | best peer | best full peer | met |"]
    lines.append("|---|---|---|--:|--:|--:|--:|---|")
    all_met = True
    for target in (target for target in TARGETS if target.workload in workloads):
        medians = workloads[target.workload]["medians"]
        for api, suffix in APIS.items():
            ours, rivals = medians.get(f"agentloop{suffix}/{target.mode}"), peers(medians, api)
            if target.same_mode:
                rivals = {k: value for k, value in rivals.items() if k.endswith(target.mode)}
            full = [value for label, value in rivals.items() if "reference" not in label]
            if not (ours and full):
                continue
            best, best_full = min(rivals.values()) / cpu(ours), min(full) / cpu(ours)
            met = best >= target.best and best_full >= target.best_full
            met &= ours["rss_mb"] < target.megabytes
            all_met &= met
            cells = [target.workload, target.mode, api, f"{cpu(ours):.3g}", f"{ours['rss_mb']:.0f}"]
            cells += [f"{best:.1f}x", f"{best_full:.1f}x", "yes" if met else "NO"]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines), all_met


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
