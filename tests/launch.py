"""Real torchrun jobs, on loopback alone."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil
import xxhash
from torch import distributed

import shardflow as sf
from shardflow.shards.writer import Encoded, Sample
from shardflow.training.loop import Run, process_group
from shardflow.training.task import make_task
from tests.datasets import write_dataset
from tests.examples import ROOT
from tests.videos import make_video

ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def agent(log, *arguments, ranks, nodes=1, node=0, port=None):
    """A torchrun process. It and its ranks are killed on leaving, with no chance to tidy up."""
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        f"--nnodes={nodes}",
    ]
    command += [f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port or free_port()}"]
    with open(log, "w") as output:
        process = psutil.Popen(
            [*command, *map(str, arguments)],
            cwd=ROOT,
            env=os.environ | ENVIRONMENT,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            for each in [process, *process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()


def run_job(name, folder, *arguments, ranks):
    """Run tests/jobs/<name>.py to its end. Returns what each rank gave to `report`."""
    log = folder / f"{name}.log"
    with agent(log, "-m", f"tests.jobs.{name}", folder, *arguments, ranks=ranks) as process:
        assert process.wait(280) == 0, log.read_text()
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(ranks)]


def report(folder, seen):
    Path(folder, f"rank{os.environ['RANK']}.json").write_text(json.dumps(seen))
    if distributed.is_initialized():  # a gloo thread still at work when Python exits aborts the process
        distributed.barrier()
        distributed.destroy_process_group()


def refusal(function, *arguments, **options):
    """The message of the UsageError that the call raises, if it does."""
    try:
        function(*arguments, **options)
    except sf.UsageError as error:
        return str(error)
    return None


def write_clips(folder, count):
    """Videos of one window each, in uneven shards."""
    samples = (
        Sample(
            f"v{n:02d}",
            {"video": Encoded("mp4", make_video(16, 16, 16, seed=n))},
            {},
            {"video": "picture/time"},
        )
        for n in range(count)
    )
    return write_dataset(folder, samples, [count - 10, 7, 3])


def digests(batch):
    """Each real item's key, with a digest of its pixels."""
    return [
        f"{key} {xxhash.xxh64_hexdigest(video.numpy().tobytes())}"
        for key, video, padding in zip(batch["__key__"], batch["video"], batch["__padding__"], strict=True)
        if not padding
    ]


def uninterrupted(url, settings, epochs, **options):
    """The global batches of the training task, from one process."""
    loader = sf.Loader(make_task(url, settings).pipeline, **options)
    return [digests(batch) for _ in range(epochs) for batch in loader]


def train_here(url, settings):
    """Train in this process, as the only rank. Returns the run and its steps."""
    with patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"), process_group(cpu=True) as device:
        run = Run(url, settings, device)
        return run, list(run.steps())


def global_batches(per_rank):
    """Fails unless the ranks took equal steps."""
    return [[item for own in step for item in own] for step in zip(*per_rank, strict=True)]
