"""A crop decoded alone has the pixels that it has in the whole picture."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardflow as sf
from shardflow.codecs import picture as codec
from shardflow.codecs.jpeg_header import plain_header
from shardflow.convert.optimize.stills import recode_picture
from shardflow.sample import Box
from shardflow.shards.writer import Encoded, Sample
from tests.datasets import picture, plain, write_dataset

HEIGHT, WIDTH = 203, 379
NOISE = np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)


@cache
def jpeg(sampling="4:2:0", interval=1, **options):
    pixels, options = (
        (NOISE[..., 0], options) if sampling == "grey" else (NOISE, options | {"subsampling": sampling})
    )
    return picture(pixels, "jpg", restart_marker_blocks=interval, **options).data


@st.composite
def boxes(draw, step=1):
    top, left = draw(st.integers(0, HEIGHT - 1)), draw(st.integers(0, WIDTH - 1))
    top, left = top - top % step, left - left % step
    return Box(top, left, draw(st.integers(1, HEIGHT - top)), draw(st.integers(1, WIDTH - left)))


def within(box, pixels, part):
    top, left = box.top - part.top, box.left - part.left
    rows = slice(top // part.reduction, -(-(top + box.height) // part.reduction))
    return pixels[rows, left // part.reduction : -(-(left + box.width) // part.reduction), :3]


@settings(max_examples=600)
@given(
    st.sampled_from(["4:2:0", "4:2:2", "4:4:4", "grey"]),
    st.sampled_from([0, 1, 2, 3, 5, 24, 48, 96, 5000]),
    st.booleans(),
    st.sampled_from([1, 2, 4, 8]),
    st.data(),
)
def test_any_box_of_any_layout(sampling, interval, progressive, reduction, data):
    file, box = jpeg(sampling, interval, progressive=progressive), data.draw(boxes(reduction))
    pixels, part = codec.decode_rgb(file, reduction=reduction, box=box)
    assert part.reduction == reduction  # Pillow, which takes irregular files, does not reduce
    assert np.array_equal(
        within(box, pixels, part), within(box, *codec.decode_rgb(file, reduction=reduction))
    )


@pytest.mark.parametrize(
    ("interval", "corner", "shape"),
    [(0, (0, 0), (152, 379)), (1, (96, 192), (56, 96)), (3, (96, 192), (56, 96)), (48, (96, 0), (56, 379))],
)
def test_only_the_tiles_under_the_box_are_decoded(interval, corner, shape):
    pixels, part = codec.decode_rgb(jpeg(interval=interval), box=Box(100, 200, 50, 80))
    assert (part[1:], pixels.shape[:2]) == (corner, shape)


@pytest.mark.parametrize("change", [b"", b"\xff\xd3\xff\xd3"])
def test_a_lost_or_extra_marker_never_shifts_the_tiles(change):
    file, box = jpeg().replace(b"\xff\xd3", change, 1), Box(100, 200, 50, 80)
    try:
        whole = within(box, *codec.decode_rgb(file))
    except sf.BadDataError:
        with pytest.raises(sf.BadDataError):
            codec.decode_rgb(file, box=box)
    else:
        assert np.array_equal(within(box, *codec.decode_rgb(file, box=box)), whole)


@given(st.lists(st.tuples(st.integers(0, 700), st.integers(0, 255)), max_size=4), boxes())
@pytest.mark.filterwarnings("ignore")
def test_a_mangled_header_is_decoded_or_called_bad(changes, box):
    file = bytearray(jpeg())
    for at, value in changes:
        file[at] = value
    try:
        size = codec.probe(bytes(file))
        pixels, part = codec.decode_rgb(bytes(file), box=box if size == (HEIGHT, WIDTH) else None)
    except sf.BadDataError:
        return
    assert size != (HEIGHT, WIDTH) or within(box, pixels, part).shape[:2] == box[2:]


@pytest.mark.parametrize("views", [False, True])
def test_restart_markers_change_no_batch(tmp_path, views):
    stages = [sf.Augment(sf.RandomResizedCrop(40), sf.HorizontalFlip())]

    def batches(interval):
        image = {"image": Encoded("jpg", jpeg(interval=interval))}
        samples = [Sample(str(number), image, {}, {"image": "picture"}) for number in range(40)]
        source = sf.Shards(write_dataset(tmp_path / str(interval), samples))
        return plain(
            list(sf.Pipeline(source, sf.Decode(), *[sf.Views(2, *stages)] if views else stages, batch_size=8))
        )

    assert batches(1) == batches(0)


def test_optimised_pictures_have_tiles_however_dense_they_are():
    dense = np.random.default_rng(0).integers(0, 2, (400, 400, 3), np.uint8) * 255
    for pixels in (dense, np.zeros_like(dense)):
        encoded = recode_picture(picture(pixels).data, (400, 400), (399, 399))
        assert plain_header(encoded.data).restart_interval == 1
