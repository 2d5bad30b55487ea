import gc
import threading
from itertools import islice

import psutil
import pytest

import shardflow as sf
from shardflow.shards.writer import Encoded, Sample
from tests.datasets import images, keys_of, plain, write_dataset
from tests.videos import make_video

BAD = ["00003", "00020", "00021", "00064", "00099"]


@pytest.fixture
def damaged(tmp_path):
    samples = list(images(100))
    write_dataset(tmp_path, samples, [50, 50])
    for key in BAD:
        tar = tmp_path / f"{int(key) // 50:05d}.tar"
        data = bytearray(tar.read_bytes())
        data[data.index(samples[int(key)].fields["image"].data) + 100] ^= 1
        tar.write_bytes(data)
    return sf.Shards(tmp_path)


def test_by_default_the_error_names_shard_key_and_field_after_the_good_batches(damaged):
    batches = iter(sf.Loader(sf.Pipeline(damaged, sf.Decode(), batch_size=3)))
    assert next(batches)["number"].tolist() == [0, 1, 2]
    with pytest.raises(sf.BadDataError, match=r"'00003' in .*00000\.tar, field 'image': its checksum"):
        next(batches)


def test_replacing_keeps_equal_steps_and_exact_resume_and_reports_the_keys(damaged):
    def loader(rank, **options):
        pipeline = sf.Pipeline(
            damaged, sf.Decode(), batch_size=5, shuffle=True, on_error="replace", rank=rank, world_size=2
        )
        return sf.Loader(pipeline, **options)

    loaders = [loader(0), loader(1, workers=2)]
    batches = [list(each) for each in loaders]
    assert [[len(batch["image"]) for batch in own] for own in batches] == [[5] * 10] * 2
    assert sorted(keys_of(batches[0] + batches[1]) + BAD) == [f"{n:05d}" for n in range(100)]
    assert sorted({sample.key for each in loaders for sample in each.bad_samples}) == BAD
    list(islice(stopped := loader(0), 2))
    (resumed := loader(0, threads=3)).load_state_dict(stopped.state_dict())
    assert plain(list(resumed)) == plain(batches[0][2:])


def test_replacing_has_a_budget(damaged):
    with pytest.raises(sf.BadDataError, match="more than max_errors=4"):
        list(sf.Pipeline(damaged, sf.Decode(), on_error="replace", max_errors=4))


def test_a_missing_shard_and_a_bug_are_not_mistaken_for_bad_samples(damaged, tmp_path):
    with pytest.raises(ZeroDivisionError, match="while loading sample '00000'"):
        list(sf.Pipeline(damaged, sf.Decode(), sf.Map(lambda item: 1 / 0), on_error="replace"))
    (tmp_path / "00001.tar").unlink()
    with pytest.raises(sf.StorageError, match=r"00001\.tar"):
        list(sf.Pipeline(sf.Shards(tmp_path), sf.Decode(), on_error="replace"))


def test_a_damaged_index_is_an_error_that_says_how_to_rebuild_it(damaged, tmp_path):
    index = tmp_path / "index" / "00000.tar.idx"
    index.write_bytes(index.read_bytes().replace(b"00001", b"00007", 1))
    with pytest.raises(sf.UsageError, match=r"00000\.tar\.idx.*shardflow index"):
        list(sf.Pipeline(damaged, on_error="replace"))


def test_an_item_that_never_returns_is_named(damaged):
    release = threading.Event()
    stuck = sf.Map(lambda item: item if item["number"] != 2 else release.wait())
    with pytest.raises(sf.ShardflowError, match=r"'00002'.*has not loaded after 1 s"):
        list(sf.Pipeline(damaged, sf.Decode(), stuck, batch_size=3, timeout=1))
    release.set()


def test_memory_threads_and_descriptors_level_off_over_abandoned_epochs(tmp_path):
    clips = [Encoded("mp4", make_video(4, 16, 16 + 2 * n)) for n in range(20)]
    samples = (Sample(f"{n}", {"video": clips[n % 20]}, {}, {"video": "picture/time"}) for n in range(2000))
    source = sf.Shards(write_dataset(tmp_path, samples, [100] * 20))
    loader = sf.Loader(sf.Pipeline(source, sf.Decode(), sf.Letterbox(128, 128), batch_size=16, shuffle=True))
    process, levels = psutil.Process(), []
    for _ in range(20):
        assert len(list(islice(loader, 6))) == 6
        gc.collect()
        levels.append((threading.active_count(), process.num_fds(), process.memory_info().rss))
    assert levels[-1][0] <= levels[4][0]
    assert levels[-1][1] <= levels[4][1]
    assert levels[-1][2] <= max(level[2] for level in levels[:8]) + (40 << 20)
