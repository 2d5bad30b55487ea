"""Threads against processes on all cores, in an epoch long enough that starting them does not count."""

import argparse
import importlib
import os
import time
from statistics import median

import shardflow as sf
from benchmarks.scratch import add_arguments, prepared

ITEMS_PER_CORE, ROUNDS = {"images": 5000, "clips": 1000}, 3


def items_per_second(loader: sf.Loader) -> float:
    began = time.perf_counter()
    return sum(len(batch["label"]) for batch in loader) / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.processes", description=__doc__)
    add_arguments(parser)
    arguments, cores = parser.parse_args(), len(os.sched_getaffinity(0))
    for workload, items in ITEMS_PER_CORE.items():
        module = importlib.import_module(f"benchmarks.workloads.{workload}")
        with prepared(arguments, workload, module.prepare) as folder:
            for contender in module.TARGETS:
                short = module.CONTENDERS[contender](folder, cores).pipeline
                repeated = sf.Mix([sf.Pipeline(short.source, *short.stages)], epoch_size=items * cores)
                pipeline = sf.Pipeline(repeated, batch_size=module.BATCH, shuffle=True)
                loaders = [sf.Loader(pipeline, workers=workers) for workers in (0, cores)]
                turns = [list(map(items_per_second, loaders)) for _ in range(ROUNDS)]
                threads, processes = map(median, zip(*turns, strict=True))
                rates = f"{threads:,.0f} a second on threads, {processes:,.0f} on processes"
                print(f"{workload:8}{contender:22}{rates}; default workers={sf.Loader(pipeline).workers}")


if __name__ == "__main__":
    main()
