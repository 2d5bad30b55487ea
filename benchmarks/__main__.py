"""Runs shardflow and its peers side by side, taking turns, on footage and photos from CORPUS."""

import argparse
import importlib
import json
import os
import pkgutil
import subprocess
import sys
from pathlib import Path
from statistics import median

from benchmarks import workloads
from benchmarks.contender import Contender, Turn
from benchmarks.scratch import add_arguments, prepared

NAMES = [module.name for module in pkgutil.iter_modules(workloads.__path__)]


def race(contenders: dict[str, Contender], rounds: int) -> dict[str, list[Turn]]:
    turns = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            turns[name].append(contender.turn())
    return turns


def measure(workload: str, names: list[str], folder: Path, rounds: int, cores: int) -> dict[str, dict]:
    """Items per CPU second on one core; then items per second, and memory, on all of them."""
    contenders = {name: Contender(workload, name, folder, 1) for name in names}
    results = {
        name: {
            "per_cpu_second": [turn.items / turn.cpu_seconds for turn in turns],
            "per_second_on_one": [turn.items / turn.wall_seconds for turn in turns],
        }
        for name, turns in race(contenders, rounds).items()
    }
    imports = {name: contender.close() for name, contender in contenders.items()}
    if cores > 1:
        contenders = {name: Contender(workload, name, folder, cores, imports[name]) for name in names}
        for name, turns in race(contenders, rounds).items():
            results[name]["per_second"] = [turn.items / turn.wall_seconds for turn in turns]
            results[name]["memory"] = contenders[name].memory
            results[name]["memory_with_queued"] = contenders[name].memory_with_queued
            contenders[name].close()
    return results


def spread(rates: list[float]) -> str:
    digits = 2 if median(rates) < 10 else 1 if median(rates) < 100 else 0
    return f"{median(rates):,.{digits}f} ({min(rates):,.{digits}f} to {max(rates):,.{digits}f})"


def report(results: dict[str, dict], targets: dict[str, float], cores: int) -> None:
    ours = [name for name in targets if name in results]
    on_all = f"{f'per second, {cores} cores':>30}{'over 1':>8}{'MB':>6}{'+queued':>8}"
    print(f"{'':44}{'per CPU second':>30}{on_all}  {' | '.join(ours)}")
    for name, result in results.items():
        line = f"{name:44}{spread(result['per_cpu_second']):>30}"
        if "memory" in result:
            scaling = median(result["per_second"]) / median(result["per_second_on_one"])
            line += f"{spread(result['per_second']):>30}{scaling:7.2f}x{result['memory'] / 1e6:6.0f}"
            line += f"{result['memory_with_queued'] / 1e6:8.0f}"
        ratios = (median(results[own]["per_cpu_second"]) / median(result["per_cpu_second"]) for own in ours)
        print(line, " " + " | ".join(f"{ratio:.2f}x" for ratio in ratios))
    print("Targets:", ", ".join(f"{name} {targets[name]:g}x" for name in ours), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add_arguments(parser)
    parser.add_argument("--only", choices=NAMES, nargs="+", default=NAMES)
    parser.add_argument("--contenders", nargs="+", default=[""], help="parts of their names")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cores", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--json", type=Path, help="a file for the results, to which they are added")
    arguments = parser.parse_args()
    for workload in arguments.only:
        module = importlib.import_module(f"benchmarks.workloads.{workload}")
        with prepared(arguments, workload, module.prepare) as folder:
            print(f"\n{module.TITLE}", flush=True)
            if arguments.contenders == [""]:
                # In a process of its own, so that no peer's threads stay behind in this one.
                check = f"import pathlib, sys, {module.__name__} as m; m.check(pathlib.Path(sys.argv[1]))"
                subprocess.run([sys.executable, "-W", "ignore", "-c", check, folder], check=True)
            names = [name for name in module.CONTENDERS if any(part in name for part in arguments.contenders)]
            results = measure(workload, names, folder, arguments.rounds, arguments.cores)
        report(results, module.TARGETS, arguments.cores)
        if arguments.json:
            earlier = json.loads(arguments.json.read_text()) if arguments.json.exists() else {}
            arguments.json.write_text(json.dumps(earlier | {workload: results}))


if __name__ == "__main__":
    main()
