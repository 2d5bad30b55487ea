import tarfile

import numpy as np
import pytest
import torch
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms import v2

import shardflow as sf
from shardflow.errors import BadDataError, UsageError
from shardflow.shards.writer import Encoded, Sample
from tests.datasets import npy, picture, plain, write_dataset
from tests.scenes import IDS, POINT, cameras_of, intrinsics, model, named, scene, write_tar

VIEWS = {"depth": "depth_*.png", "labels": "gestalt_*.png", "K": "K_*.npy"}
KINDS = {"depth_*": "depth", "gestalt_*": "id_map/rgb", "K_*": "intrinsics", "colmap.zip": "colmap"}


@pytest.fixture
def tar(tmp_path):
    return write_tar(tmp_path / "0.tar", named({"a": scene(0), "b": scene(1, [(24, 32), (40, 30)])}))


def assembled():
    return sf.AssembleScene(VIEWS, {"model": "colmap.zip"})


@pytest.mark.parametrize("last", [[], [sf.Resize(12)], [sf.Letterbox(height=20, width=20), sf.ToPIL()]])
def test_the_eager_form_agrees_with_the_planned_one(tar, last):
    stages = [assembled(), sf.SampleViews(3, pick="spread"), *last]
    planned = list(sf.Pipeline(sf.Shards(tar, kinds=KINDS), sf.Decode(), *stages))
    samples = webdataset.SimpleShardList([str(tar)]), webdataset.tarfile_to_samples()
    eager = list(webdataset.DataPipeline(*samples, sf.Decode(kinds=KINDS), *stages))
    streamed = list(sf.Pipeline(sf.Stream(str(tar), kinds=KINDS), sf.Decode(), *stages))
    assert [item["view_ids"] for item in planned] == [[IDS[0], IDS[1], IDS[3]], IDS[:2]]
    for one, other in zip(planned * 2, eager + streamed, strict=True):
        assert all(plain(one[name]) == plain(other[name]) for name in [*VIEWS, "model", "view_ids"])


def test_views_that_are_not_chosen_are_not_read(tar):
    source = sf.Shards(tar, kinds=KINDS)
    with tarfile.open(tar) as archive:
        offset = archive.getmember(f"a.depth_{IDS[2]}.png").offset_data
    with open(tar, "r+b") as file:
        file.seek(offset)
        file.write(bytes(50))
    assert len(list(sf.Pipeline(source, sf.Decode(), assembled(), sf.SampleViews(2, pick="first")))) == 2
    with pytest.raises(BadDataError, match="checksum"):
        list(sf.Pipeline(source, sf.Decode(), assembled(), sf.SampleViews(3, pick="first")))


def dotted(size):
    """A map that marks where the cameras see POINT."""
    x, y, _ = (intrinsics(size) @ POINT).astype(int)
    labels = np.zeros(size, np.uint8)
    labels[y - 2 : y + 3, x - 2 : x + 3] = 1
    return picture(labels)


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    sizes = {"Left.1": (61, 81), "right": (121, 91)}
    fields = {
        "labels": {view: dotted(size) for view, size in sizes.items()},
        "K": {view: npy(intrinsics(size)) for view, size in sizes.items()},
        "model": Encoded("zip", model(sizes)),
    }
    kinds = {"labels": "id_map/view", "K": "intrinsics/view", "model": "colmap"}
    return write_dataset(tmp_path_factory.mktemp("marked"), [Sample("a", fields, {}, kinds)])


@pytest.mark.parametrize(
    "stage",
    [
        sf.Letterbox(height=50, width=70),
        sf.Crops(1, 40),
        sf.Augment(sf.RandomResizedCrop(64, scale=(0.6, 1)), sf.HorizontalFlip(1)),
        sf.Augment(v2.Resize((40, 50))),
    ],
    ids=repr,
)
def test_cameras_still_point_at_the_same_pixels(marked, stage):
    (item,) = sf.Pipeline(sf.Shards(marked), sf.Decode(), sf.AssembleScene(), stage)
    cameras = cameras_of(item["model"])
    for view, labels, own in zip(item["view_ids"], item["labels"], item["K"], strict=True):
        centre = (labels[0].nonzero().float().mean(0).flip(0) + 0.5).numpy()
        size, matrix, point = cameras[view]
        assert size == labels.shape[1:]
        for seen in (own.numpy() @ POINT, matrix @ POINT, point):
            assert seen[:2] == pytest.approx(centre, abs=1)


def test_a_rotation_is_refused_rather_than_leaving_cameras_stale(marked):
    turn = sf.Augment(sf.RandomAffine(degrees=30))
    with pytest.raises(BadDataError, match="cannot follow a rotation"):
        list(sf.Pipeline(sf.Shards(marked), sf.Decode(), sf.AssembleScene(), turn))


def test_views_of_pictures_make_a_batch(tmp_path):
    views = {view: picture(np.full((8, 6, 3), level, np.uint8)) for view, level in [("10", 1), ("9", 2)]}
    url = write_dataset(tmp_path, [Sample(key, {"rgb": views}, {}, {"rgb": "picture/view"}) for key in "ab"])
    stages = sf.Decode(), sf.AssembleScene(), sf.SampleViews(3, repeat=True), sf.Resize(4, 4)
    (batch,) = sf.Pipeline(sf.Shards(url), *stages, batch_size=2)
    assert batch["view_ids"] == [["10", "9", "10"]] * 2
    assert torch.equal(batch["rgb"], torch.tensor([1, 2, 1]).byte().view(3, 1, 1, 1).expand(2, 3, 3, 4, 4))


@given(
    st.integers(1, 12), st.integers(1, 8), st.integers(0, 4), st.sampled_from(["random", "first", "spread"])
)
def test_chosen_views_are_distinct_ordered_and_aligned(present, fewest, more, pick):
    members = {f"n_{view:02d}.cls": b"%d" % view for view in range(present)}
    scenes = sf.AssembleScene({"n": "n_*.cls"})(sf.Decode()([members | {"__key__": "a"}]))
    (item,) = sf.SampleViews((fewest, fewest + more), pick=pick)(scenes)
    assert item["n"] == sorted(set(item["n"])) == [int(view) for view in item["view_ids"]]
    assert min(fewest, present) <= len(item["n"]) <= fewest + more


def test_the_longer_pattern_wins():
    members = {"__key__": "a", "d_x.cls": b"1", "d_conf_x.cls": b"2", "other.cls": b"3"}
    (item,) = sf.AssembleScene({"d": "d_*.cls", "conf": "d_conf_*.cls"})(sf.Decode()([members]))
    assert (item["view_ids"], item["d"], item["conf"], item["other.cls"]) == (["x"], [1], [2], 3)


def test_mistakes_say_what_to_do(tar):
    with pytest.raises(UsageError, match=r"needs one \*"):
        sf.AssembleScene({"depth": "depth.png"})
    for count in (0, 1.5, (3, 2), None):
        with pytest.raises(UsageError, match="count="):
            sf.SampleViews(count)
    with pytest.raises(UsageError, match=r"put AssembleScene\(\) before"):
        list(sf.Pipeline(sf.Shards(tar), sf.Decode(), sf.SampleViews(2)))
    with pytest.raises(BadDataError, match="it has no views"):
        list(sf.Pipeline(sf.Shards(tar), sf.Decode(), sf.AssembleScene({"rgb": "rgb_*.jpg"})))
