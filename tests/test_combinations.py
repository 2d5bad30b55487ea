"""Every recipe under workers, resume and `Mix`, and stages together on the planned and the eager path."""

import json
from dataclasses import is_dataclass
from itertools import islice

import numpy as np
import pytest
from PIL import Image

import shardflow as sf
from shardflow.convert import convert
from shardflow.shards.writer import Encoded, Sample
from tests import grounding_files, scenes
from tests.datasets import frame_folders, npy, plain, videos, write_dataset
from tests.vace_sources import write_bundles
from tests.videos import make_video, moving_frames


def comparable(value):
    value = vars(value) if is_dataclass(value) else value
    if isinstance(value, Image.Image):
        return value.mode, value.size, value.tobytes()
    if isinstance(value, dict):
        return {name: comparable(entry) for name, entry in value.items() if name != "__source__"}
    return [comparable(entry) for entry in value] if isinstance(value, list | tuple) else plain(value)


def vace(folder):
    convert("vace", write_bundles(folder / "source", [9, 5, 13]), folder / "data", workers=1)
    options = {"frames": 5, "mask": True, "jitter": 2, "dilate": 2, "dropout": 0.3, "noise": True}
    return sf.recipes.vace_windows, folder / "data", options


def manifest(folder):
    for number, pixels in enumerate(moving_frames(5, 24, 32)):
        Image.fromarray(pixels).save(folder / f"{number}.jpg")
    records = [{"image_path": f"{n}.jpg"} for n in range(3)] + [{"frame_paths": ["3.jpg", "4.jpg"]}]
    (folder / "m.json").write_text(
        json.dumps([r | {"task": "t", "prompt": "p", "label": 1} for r in records])
    )
    convert("manifest", folder / "m.json", folder / "data", workers=1)
    return sf.recipes.frame_manifest, folder / "data", {"stages": [sf.Augment(sf.RandomResizedCrop(16))]}


def grounding(folder):
    data = grounding_files.converted(grounding_files.veval(folder, [9, 7, 4, 5]), folder)
    return sf.recipes.video_grounding, data, {"size": 32, "stages": [sf.Augment(sf.HorizontalFlip())]}


def hoho(folder):
    source = scenes.publish(folder, train={f"ab{n}": scenes.scene(n) for n in range(4)})
    return sf.recipes.hoho_scenes, source, {"views": 2, "size": 16}


def clips(folder):
    data = write_dataset(folder, [*videos([20, 12]), *frame_folders([13, 9])])
    options = {"seconds": 0.3, "views": 2, "frames": 3, "time_difference": 0.5}
    return sf.recipes.frame_clips, data, options | {"stages": [sf.Augment(sf.RandomResizedCrop(16))]}


@pytest.fixture(scope="module", params=[vace, manifest, grounding, hoho, clips])
def recipe(request, tmp_path_factory):
    function, url, own = request.param(tmp_path_factory.mktemp("recipe"))
    return lambda **options: function(url, **own, **{"shuffle": True} | options)


def test_workers_and_a_resume_on_more_ranks_change_nothing(recipe):
    def loader(workers=0, **options):
        return sf.Loader(recipe(global_batch_size=2, collate=list, **options), workers=workers)

    whole, stopped = comparable(list(loader())), loader(workers=2)
    assert comparable(list(islice(stopped, 1))) == whole[:1]
    ranks = [loader(rank=rank, world_size=2) for rank in (0, 1)]
    for rank in ranks:
        rank.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    assert comparable([first + second for first, second in zip(*ranks, strict=True)]) == whole[1:]


def test_a_recipes_own_batches_pass_through_workers(recipe):
    assert comparable(list(sf.Loader(recipe(batch_size=2), workers=2))) == comparable(
        list(recipe(batch_size=2))
    )


def test_a_recipe_in_a_mix_gives_its_own_items(recipe):
    alone = recipe(shuffle=False)
    assert comparable(list(sf.Pipeline(sf.Mix([alone])))) == comparable(list(alone))
    assert len(list(sf.Pipeline(sf.Mix([alone, recipe()], [1, 3]), shuffle=True))) == 2 * len(alone)


@pytest.fixture(scope="module")
def annotated(tmp_path_factory):
    rng, kinds = (
        np.random.default_rng(0),
        {"video": "picture/time", "ids": "id_map/time", "boxes": "boxes/time"},
    )
    fields = {
        "video": Encoded("mp4", make_video(12, 48, 64, gop=12)),
        "ids": npy(rng.integers(0, 4, (12, 48, 64), np.uint8)),
        "boxes": npy(np.sort(rng.uniform(0, 48, (12, 2, 4))).astype(np.float32)),
    }
    return sf.Shards(write_dataset(tmp_path_factory.mktemp("annotated"), [Sample("a", fields, {}, kinds)]))


CROP = sf.Augment(sf.RandomResizedCrop(16), sf.HorizontalFlip())
BACKWARDS = sf.StrideSample(3, (1, 2), reverse=0.5)
CHAINS = {
    "views as PIL": [sf.Views(2, BACKWARDS, CROP), sf.ToPIL()],
    "PIL in views": [sf.Views(2, BACKWARDS, CROP, sf.ToPIL())],
    "PIL, then frames": [sf.ToPIL(), BACKWARDS],
    "PIL, then views": [sf.ToPIL(), sf.Views(2, BACKWARDS)],
    "crops as PIL": [sf.Crops(3, 24), sf.ToPIL(), BACKWARDS],
    "views of views": [sf.Views(2, sf.Views(2, CROP), BACKWARDS), sf.Letterbox(20, 24)],
    "views of crops": [sf.Views(2, BACKWARDS), sf.Crops(3, 24)],
    "crops in views": [sf.Views(2, sf.Crops(3, 24)), BACKWARDS],
    "colour between crops": [CROP, sf.Augment(sf.ColorJitter(0.4)), sf.Crops(1, 8), BACKWARDS],
    "differences": [sf.TemporalDifference(0.7), CROP, BACKWARDS],
    "differences in views": [sf.Views(2, sf.TemporalDifference(0.5), CROP), sf.ToPIL()],
    "views of differences": [sf.TemporalDifference(), sf.Views(2, BACKWARDS, CROP)],
    "thresholds in views": [sf.Threshold("ids"), sf.Views(2, BACKWARDS, CROP), sf.ToPIL()],
    "composites": [sf.Views(2, CROP), sf.Composite(["ids"], "shown"), BACKWARDS],
    "dropout, then frames": [
        sf.Augment(sf.FrameDropout(0.5), sf.Jitter(2), fields=["video"]),
        BACKWARDS,
        sf.ToPIL(),
    ],
    "noise, then frames": [sf.Augment(sf.GaussianNoise(4), fields=["video"]), BACKWARDS],
}


@pytest.mark.parametrize("name", CHAINS)
def test_planned_windows_that_share_a_decode_equal_eager_ones(annotated, name):
    def items(*barrier, **options):
        stages = sf.Decode(exact=True), sf.Window(6, step=2), *barrier, *CHAINS[name]
        return comparable(list(sf.Pipeline(annotated, *stages, **options)))

    eager = items(sf.Map(dict))
    assert len(eager) == 4 and items() == eager
    assert items(batch_size=4, collate=list) == [eager]


@pytest.mark.parametrize(
    "views", [sf.Views(2, sf.StrideSample(3)), sf.ClipViews(sf.Clips(0.12, "constant", count=2))], ids=repr
)
def test_a_bucket_goes_by_the_frames_that_views_leave(tmp_path, views):
    source = sf.Shards(write_dataset(tmp_path, frame_folders([12])))
    (item,) = sf.Pipeline(source, sf.Decode(), views, sf.Bucket(frames=[3, 8]))
    assert item["video"].shape[:2] == (2, 3)


def test_recipes_take_a_bucket_among_their_stages(tmp_path):
    data = write_dataset(tmp_path / "clips", [*videos([20, 12], 64, 32), *frame_folders([13, 9])])
    bucket = sf.Bucket([(16, 24), (24, 16)])
    batches = sf.recipes.frame_clips(data, seconds=0.3, frames=3, stages=[bucket], batch_size=2, shuffle=True)
    assert {batch["input"].shape for batch in batches} == {(2, 3, 3, 16, 24), (2, 3, 3, 24, 16)}
    _, data, _ = grounding(tmp_path)
    datapoints = sf.recipes.video_grounding(data, stages=[bucket])
    assert {image.size for datapoint in datapoints for image in datapoint.images} == {(16, 24)}
