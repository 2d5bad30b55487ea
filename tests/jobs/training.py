"""The trainer, writing each step down. Given a number of steps, it then waits to be killed."""

import json
import os
import sys
import time
from pathlib import Path

from shardflow.training.loop import Run, process_group
from shardflow.training.settings import Settings
from tests.launch import digests

folder, url, settings, *last = sys.argv[1:]

with process_group(cpu=True) as device, Path(folder, f"rank{os.environ['RANK']}.jsonl").open("w") as log:
    for taken, step in enumerate(Run(url, Settings(**json.loads(settings)), device).steps(), 1):
        print(json.dumps([digests(step.batch), step.loss.item()]), file=log, flush=True)
        if last == [str(taken)]:
            time.sleep(300)
