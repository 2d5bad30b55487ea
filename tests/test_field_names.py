import pytest

import shardflow as sf
from tests.datasets import frame_folders, images, write_dataset

LIMITED = [
    lambda name: sf.Resize(8, 8, fields=[name]),
    lambda name: sf.Augment(sf.HorizontalFlip(), fields=name),
    lambda name: sf.Views(2, sf.Letterbox(height=8, width=8, fields=[name])),
    lambda name: sf.ToPIL(name),
]


@pytest.mark.parametrize("limited", LIMITED)
def test_a_name_that_no_item_can_have_is_refused(tmp_path, limited):
    folder = write_dataset(tmp_path, images(2))
    with pytest.raises(sf.UsageError, match=r"limited to 'imgae', but the fields are .*image"):
        sf.Pipeline(sf.Shards(folder), sf.Decode(), limited("imgae"))
    renamed = sf.Shards(folder, fields={"photo": "image"})
    with pytest.raises(sf.UsageError, match="limited to 'image', but the fields are photo"):
        sf.Pipeline(renamed, sf.Decode(), limited("image"))
    assert len(list(sf.Pipeline(renamed, sf.Decode(), limited("photo")))) == 2


def test_a_field_may_come_from_a_map_or_from_one_source_of_a_mix(tmp_path):
    stills = sf.Shards(write_dataset(tmp_path / "stills", images(2)))
    add = sf.Map(lambda item: item | {"copy": item["image"]}, kinds={"copy": "picture"})
    item, _ = sf.Pipeline(stills, sf.Decode(), add, sf.Resize(8, 8, fields=["copy"]))
    assert (item["copy"].shape, item["image"].shape) == ((3, 8, 8), (3, 24, 32))
    clips = sf.Shards(write_dataset(tmp_path / "clips", frame_folders([2])))
    mix = sf.Mix([sf.Pipeline(source, sf.Decode()) for source in (stills, clips)])
    items = sf.Pipeline(mix, sf.Resize(8, 8, fields=["video"]))
    assert [item["video"].shape for item in items if "video" in item] == [(2, 3, 8, 8)]
