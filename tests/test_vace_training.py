"""scripts/train_vace.py on two real processes."""

import json
import shutil

import pytest
import torch

from shardflow.convert import convert
from tests.examples import ROOT
from tests.launch import agent
from tests.vace_sources import write_bundles

pytest.importorskip("accelerate")


def test_every_window_is_seen_once_an_epoch_and_a_crash_changes_nothing(tmp_path, monkeypatch):
    from safetensors.torch import load_file

    convert("vace", write_bundles(tmp_path / "source", [5] * 5), tmp_path / "windows", workers=1)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))

    def run(name, output, crash_at=0, ranks=2):
        monkeypatch.setenv("TOY_LOG", str(tmp_path / name))
        monkeypatch.setenv("TOY_CRASH_AT", str(crash_at))
        command = ["scripts/train_vace.py", tmp_path / "windows", "--output", tmp_path / output]
        command += ["--model", "tests.jobs.vace_model:Toy", "--options", '{"noise": true}']
        command += ["--epochs", 3, "--save-steps", 2, "--learning-rate", 0.1]
        with agent(log := tmp_path / f"{name}.log", *command, ranks=ranks) as process:
            assert bool(process.wait(280)) == bool(crash_at), log.read_text()
        return [
            [*map(json.loads, (tmp_path / f"{name}.{rank}").read_text().splitlines())]
            for rank in range(ranks)
        ]

    whole = run("whole", "a")
    assert [len(rank) for rank in whole] == [9, 9]
    for start in (0, 3, 6):
        names = [name for rank in whole for name, padding, _ in rank[start : start + 3] if not padding]
        assert sorted(names) == [f"vace/window_00{n}" for n in range(5)]
    assert len({draw for rank in whole for _, padding, draw in rank if not padding}) == 15

    assert run("crashed", "b", crash_at=6) == [rank[:5] for rank in whole]
    shutil.copytree(tmp_path / "b", tmp_path / "c")
    assert run("resumed", "b") == [rank[4:] for rank in whole]
    first, second = (load_file(tmp_path / f"{output}/step-9/model.safetensors")["gain"] for output in "ab")
    assert first.all() and torch.equal(first, second)

    in_turn = [item for step in list(zip(*whole, strict=True))[4:] for item in step if not item[1]]
    assert run("alone", "c", ranks=1) == [in_turn]
    assert torch.allclose(first, load_file(tmp_path / "c/step-9/model.safetensors")["gain"], atol=1e-5)
