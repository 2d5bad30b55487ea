"""Real jobs of several processes, with gloo."""

import json
import time
from dataclasses import asdict, replace

import numpy as np
import pytest

import shardflow as sf
from shardflow.convert import convert
from shardflow.training.settings import Settings
from tests.datasets import keys_of, numbered, write_dataset
from tests.launch import agent, digests, free_port, global_batches, run_job, train_here, write_clips


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    url = write_dataset(tmp_path_factory.mktemp("uneven"), numbered(20), [10, 7, 3])
    return url, run_job("collectives", tmp_path_factory.mktemp("job"), url, ranks=3)


@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.parametrize(("case", "first", "sizes"), [("all", 0, [6, 6, 6, 2]), ("filtered", 7, [6, 6, 1])])
def test_uneven_shards_take_equal_steps_with_an_all_reduce_in_each(uneven, world_size, case, first, sizes):
    ranks = [rank[str(world_size)][case] for rank in uneven[1][:world_size]]
    assert [[step["over all ranks"] for step in steps] for steps in ranks] == [sizes] * world_size
    keys = [key for steps in ranks for step in steps for key in step["keys"]]
    assert sorted(keys) == [f"{n:05d}" for n in range(first, 20)]


def test_a_distributed_checkpoint_from_two_ranks_resumes_on_three(uneven):
    url, ranks = uneven
    reference = sf.Pipeline(sf.Shards(url), batch_size=6, shuffle=True)
    reference.set_epoch(4)
    before, after = (rank["saved"] for rank in ranks[:2]), (rank["loaded"] for rank in ranks)
    assert global_batches(before) + global_batches(after) == [keys_of([batch]) for batch in reference]


def logged_steps(folder):
    """For each rank, the (items, loss) of the steps that it has finished writing down."""
    logs = sorted(folder.glob("rank*.jsonl"))
    return [[json.loads(line) for line in log.read_text().split("\n")[:-1]] for log in logs]


def test_a_two_agent_job_killed_mid_epoch_resumes_on_three_ranks_as_if_it_had_not_been(tmp_path):
    url = write_clips(
        tmp_path / "clips", 25
    )  # four steps of 6, and one in which most ranks have only padding
    settings = Settings(epochs=3, global_batch_size=6, size=16, checkpoint_every=2)
    saving = json.dumps(asdict(replace(settings, checkpoint=str(tmp_path / "run.pt"))))
    (before := tmp_path / "before").mkdir()
    (after := tmp_path / "after").mkdir()

    job, place = ("-m", "tests.jobs.training", before, url, saving, 8), {"nodes": 2, "port": free_port()}
    with (
        agent(before / "0.log", *job, ranks=1, node=0, **place) as first,
        agent(before / "1.log", *job, ranks=1, node=1, **place) as second,
    ):
        while list(map(len, logged_steps(before))) != [8, 8]:
            assert first.poll() is second.poll() is None, [log.read_text() for log in before.glob("*.log")]
            time.sleep(0.1)
    with agent(after / "0.log", "-m", "tests.jobs.training", after, url, saving, ranks=3) as resumed:
        assert resumed.wait(280) == 0, (after / "0.log").read_text()

    _, steps = train_here(url, settings)
    # The eighth step came after the last checkpoint, and so is taken again.
    for folder, expected in [(before, steps[:8]), (after, steps[7:])]:
        ranks = logged_steps(folder)
        assert global_batches([items for items, _ in own] for own in ranks) == [
            digests(s.batch) for s in expected
        ]
        losses = np.mean([[loss for _, loss in own] for own in ranks], axis=0)
        assert losses == pytest.approx([step.loss.item() for step in expected], abs=2e-3)


def test_the_script_trains_on_real_footage(corpus, tmp_path):
    convert("videos", corpus / "videos" / "sam2", tmp_path / "sam2", workers=1)
    command = "scripts/train.py", tmp_path / "sam2", "--epochs=1", f"--checkpoint={tmp_path / 'run.pt'}"
    with agent(log := tmp_path / "log", *command, ranks=2) as process:
        assert process.wait(280) == 0, log.read_text()
    assert "on 2 x cpu\nepoch 1/1  step 6/6  loss " in log.read_text()
    assert (tmp_path / "run.pt").exists()
