"""Runs the benchmarks and prints their tables: `python -m benchmarks [SECTION ...]`. Use a quiet machine."""

import argparse
from pathlib import Path

from benchmarks import (
    command,
    engines,
    gpu,
    lifecycle,
    replicas,
    rollout_tp,
    scale,
    services,
    side_by_side,
    soak,
    trainer,
)

SECTIONS = {
    "replicas": replicas,
    "command": command,
    "engines": engines,
    "trainer": trainer,
    "services": services,
    "lifecycle": lifecycle,
    "scale": scale,
    "tiles": rollout_tp,
    "gpu": gpu,
    "soak": soak,
}


def draw(totals, path):
    from matplotlib.figure import Figure

    shown = list(totals)[:3]
    figure = Figure(figsize=(3 + 2.6 * len(shown), 2.6), layout="constrained")
    for axes, workload in zip(figure.subplots(1, len(shown), sharey=True, squeeze=False)[0], shown, strict=True):
        titles, times = zip(*reversed(totals[workload].items()), strict=True)
        colours = ["tab:green" if title.startswith("mx_plugins") else "darkgray" for title in titles]
        axes.bar_label(axes.barh([title.replace("`", "") for title in titles], times, color=colours), fmt=" %.0f")
        axes.set(title=workload, xlabel="ms, step end to installed", xlim=(0, 1.25 * max(times)))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    everything = [*side_by_side.WORKLOADS, *SECTIONS]
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(everything)}; by default all")
    parser.add_argument("--chart", type=Path, help="draw the first three workloads into this file")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(everything):
        parser.error(f"no such section: {', '.join(unknown)}")
    chosen = args.sections or everything
    totals = side_by_side.report([name for name in chosen if name not in SECTIONS])
    if args.chart and totals:
        draw(totals, args.chart)
    for name in filter(SECTIONS.__contains__, chosen):
        SECTIONS[name].report()


if __name__ == "__main__":
    main()
