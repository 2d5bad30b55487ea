"""The share of a Loader's CPU time in which it holds the GIL, sampled with py-spy on one decoding thread."""

import argparse
import importlib
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.scratch import add_arguments, prepared

WORKLOADS, SECONDS, RATE = ["videos", "frames", "images", "grounding", "vace", "clips", "manifest"], 5, 200


def load_for_ever(workload: str, contender: str, folder: str) -> None:
    loader = importlib.import_module(f"benchmarks.workloads.{workload}").CONTENDERS[contender](
        Path(folder), 1
    )
    loader.threads, loader.workers = 1, 0
    print(flush=True)
    while True:
        for _ in loader:
            pass


def share(workload: str, contender: str, folder: Path) -> float:
    import psutil

    code = "import sys, benchmarks.gil as gil; gil.load_for_ever(*sys.argv[1:])"
    with psutil.Popen(
        [sys.executable, "-c", code, workload, contender, folder], stdout=subprocess.PIPE
    ) as loader:
        try:
            loader.stdout.readline()
            time.sleep(1)
            spy, samples = Path(sys.executable).with_name("py-spy"), folder / "samples.txt"
            options = f"record --gil --nonblocking -f raw -d {SECONDS} -r {RATE} -p {loader.pid} -o {samples}"
            loader.cpu_percent()
            subprocess.run([spy, *options.split()], check=True, capture_output=True)
            busy = loader.cpu_percent() / 100
        finally:
            loader.kill()
    return sum(int(line.split()[-1]) for line in samples.read_text().splitlines()) / (SECONDS * RATE * busy)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gil", description=__doc__)
    add_arguments(parser)
    arguments = parser.parse_args()
    for workload in WORKLOADS:
        module = importlib.import_module(f"benchmarks.workloads.{workload}")
        with prepared(arguments, workload, module.prepare) as folder:
            for contender in module.TARGETS:
                held = share(workload, contender, folder)
                print(
                    f"{workload:10}{contender:22}{held:6.1%}: enough for {1 / held:.0f} threads", flush=True
                )


if __name__ == "__main__":
    main()
