"""Draws the results of `python -m benchmarks --json FILE`, as ratios to the fastest peer."""

import argparse
import json
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

OURS = {"shardflow": "#1f6fb2", "shardflow --optimize": "#f0a030"}


def is_peer(name: str) -> bool:
    """One that reads the source's bytes, set up as its own docs advise."""
    return not name.startswith(("shardflow", "hand-tuned")) and "optimised files" not in name


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.plot", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    figure = Figure((8, 4.8), layout="constrained")
    axes, labels = figure.subplots(), []
    for row, (workload, results) in enumerate(json.loads(arguments.results.read_text()).items()):
        rates = {name: median(result["per_cpu_second"]) for name, result in results.items()}
        peer = max(filter(is_peer, rates), key=rates.__getitem__)
        labels.append(f"{workload}\n{peer}")
        for shift, name in zip((-0.19, 0.19), OURS, strict=True):
            if name in rates:
                bar = axes.barh(row + shift, rates[name] / rates[peer], 0.36, color=OURS[name], label=name)
                axes.bar_label(bar, fmt=" %.2fx", fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(labels)), labels, fontsize=8)
    axes.set_xlabel("Items per CPU second, over those of the fastest peer")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    bars = dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
    axes.legend(bars.values(), bars, loc="upper right", frameon=False)
    figure.savefig(arguments.picture, dpi=110)


if __name__ == "__main__":
    main()
