"""Three ranks, of which the first two also act as a job of their own."""

import sys
from datetime import timedelta
from itertools import islice

import pyarrow.compute as pc
import torch.distributed as distributed
import torch.distributed.checkpoint as checkpoint
from torch.utils.data import DataLoader

import shardflow as sf
from tests.datasets import keys_of
from tests.launch import report

folder, url = sys.argv[1:]
distributed.init_process_group("gloo", timeout=timedelta(seconds=120))
rank, pair = distributed.get_rank(), distributed.new_group([0, 1])


def pipeline(*stages, **options):
    return sf.Pipeline(sf.Shards(url), *stages, global_batch_size=6, shuffle=True, **options)


def epoch(loader, group=None):
    """A rank with a step more or fewer than the others would hang here."""
    steps = []
    for batch in loader:
        distributed.all_reduce(items := (~batch["__padding__"]).sum(), group=group)
        steps.append({"keys": keys_of([batch]), "over all ranks": items.item()})
    return steps


def uneven(group=None, **place):
    kept = sf.Filter(pc.field("number") > 6)
    return {
        "all": epoch(sf.Loader(pipeline(**place)), group),
        "filtered": epoch(DataLoader(pipeline(kept, **place), batch_size=None, num_workers=2), group),
    }


seen = {"3": uneven()}
if rank < 2:
    seen["2"] = uneven(pair, rank=rank, world_size=2)
    loader = sf.Loader(pipeline(rank=rank, world_size=2))
    loader.set_epoch(4)
    seen["saved"] = [keys_of([batch]) for batch in islice(loader, 2)]
    checkpoint.save({"loader": loader}, checkpoint_id=f"{folder}/checkpoint", process_group=pair)
distributed.barrier()
checkpoint.load({"loader": (loader := sf.Loader(pipeline()))}, checkpoint_id=f"{folder}/checkpoint")
seen["loaded"] = [keys_of([batch]) for batch in loader]
report(folder, seen)
