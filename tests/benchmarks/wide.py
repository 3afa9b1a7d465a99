"""Times agentloop alone on awkward jobs, at a usual size and at ten times that size.

    python wide.py [JOB ... | --publish]

Each figure is the client's CPU in ms, the least of up to five runs. The model is a script. Growth
is the larger figure over the smaller, for the mode that grows most.
"""

import resource
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

from publish import SPEED_PAGE, replace_figures
from wide_jobs import features, sizes  # noqa: F401
from wide_jobs.harness import JOBS

from agentloop.testing import MODES


def cpu_ms(works, mode):
    """The least for each piece of work. They take turns, so that a slow spell falls on both."""
    samples = [[] for _ in works]
    while len(samples[-1]) < 5 and sum(samples[-1]) < 10:
        for work, taken in zip(works, samples, strict=True):
            began = time.process_time()
            work(mode)
            taken.append(time.process_time() - began)
    return [min(taken) * 1e3 for taken in samples]


def help_command():
    def least_ms(*command):
        def once():
            began = time.perf_counter()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            return time.perf_counter() - began

        return min(once() for _ in range(20)) * 1e3

    bare, click = (least_ms(sys.executable, "-c", code) for code in ("pass", "import click"))
    ours = least_ms(Path(sys.executable).with_name("agentloop"), "--help")
    return (
        f"`agentloop --help` takes {ours:.0f} ms. A bare interpreter takes {bare:.0f} ms, "
        f"and one that imports click {click:.0f} ms."
    )


def memory_of_a_result():
    with JOBS["result_megabytes"][1](100) as work:
        tracemalloc.start()
        work(MODES[0])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return f"At its peak, a run allocates {peak / 1e6:.0f} MB beside a result of 100 MB."


def report_lines(names):
    yield f"| job | size | {' | '.join(map(str, MODES))} | growth |\n|---{'|--:' * 6}|"
    for name in names:
        usual, prepare = JOBS[name]
        with prepare(usual) as small_job, prepare(10 * usual) as large_job:
            pairs = [cpu_ms([small_job, large_job], mode) for mode in MODES]
        cells = [f"{small:,.1f} / {large:,.1f}" for small, large in pairs]
        growth = max(large / small for small, large in pairs)
        label = name.replace("_", " ")
        yield f"| {label} | {usual:,} / {10 * usual:,} | {' | '.join(cells)} | {growth:.1f}x |"
    yield f"\n{memory_of_a_result()} {help_command()}"


def main():
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    publishing, lines = sys.argv[1:] == ["--publish"], []
    for line in report_lines(JOBS if publishing else sys.argv[1:] or JOBS):
        print(line, flush=True)
        lines.append(line)
    if publishing:
        replace_figures(SPEED_PAGE, "large jobs", "\n".join(lines))


if __name__ == "__main__":
    main()
