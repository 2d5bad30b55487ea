import io
import struct
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps, PngImagePlugin

import shardflow as sf
from shardflow.codecs import arrays
from shardflow.codecs import picture as codec
from shardflow.shards.writer import Sample
from tests.datasets import picture, psnr, write_dataset
from tests.videos import moving_frames

JPEG = picture(moving_frames(1, 203, 157)[0], "jpg").data


def load(folder, contents, kind="picture", stages=()):
    samples = [Sample(str(n), {"image": content}, {}, {"image": kind}) for n, content in enumerate(contents)]
    return [
        item["image"] for item in sf.Pipeline(sf.Shards(write_dataset(folder, samples)), sf.Decode(), *stages)
    ]


@pytest.mark.filterwarnings("ignore:Palette images")
def test_every_real_picture_comes_out_upright_in_three_channels(corpus, tmp_path):
    paths = [path for path in sorted(corpus.glob("images/**/*.*")) if path.suffix != ".txt"]
    for path, loaded in zip(paths, load(tmp_path, paths), strict=True):
        image = ImageOps.exif_transpose(Image.open(path))
        if image.mode == "I;16":
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        assert psnr(loaded.permute(1, 2, 0), image.convert("RGB")) > 50, path


@pytest.mark.parametrize("extension", ["jpg", "png", "webp", "tiff"])
def test_all_eight_orientations_give_one_picture(tmp_path, extension):
    upright = Image.fromarray(moving_frames(1, 64, 96)[0])
    turns = [None, "FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_90", "TRANSVERSE"]
    contents = []
    for orientation, turn in enumerate([*turns, "ROTATE_270"], 1):
        (exif := Image.Exif())[274] = orientation
        contents.append(
            picture(upright.transpose(Image.Transpose[turn]) if turn else upright, extension, exif=exif)
        )
    for loaded in load(tmp_path, contents):
        assert psnr(loaded.permute(1, 2, 0), upright) > 28


def test_depth_and_palette_masks_keep_their_values_through_resizing(tmp_path):
    depth = np.array([[0, 255], [256, 65535]], np.uint16).repeat(5, 0).repeat(5, 1)
    palette = Image.fromarray(np.array([[0, 3], [200, 1]], np.uint8).repeat(5, 0).repeat(5, 1))
    palette.putpalette([9] * 768)
    for kind, stored, values in (("depth", depth, depth), ("id_map", palette, np.asarray(palette))):
        assert np.array_equal(load(tmp_path / kind, [picture(stored)], kind)[0][0], values)
        (resized,) = load(tmp_path / f"{kind}-resized", [picture(stored)], kind, [sf.Resize(7, 13)])
        assert torch.unique(resized).tolist() == np.unique(values).tolist()


@pytest.mark.filterwarnings("ignore")
@given(st.lists(st.tuples(st.integers(0, 700), st.integers(0, 255)), max_size=4), st.integers(0, len(JPEG)))
def test_a_mangled_jpeg_is_decoded_or_called_bad(changes, length):
    data = bytearray(JPEG)
    for at, value in changes:
        data[at] = value
    for mangled in (bytes(data), bytes(data[:length])):
        try:
            assert codec.probe(mangled) == codec.decode_rgb(mangled)[0].shape[:2]
        except sf.BadDataError:
            continue


@pytest.mark.parametrize("extension", ["jpg", "png", "webp", "avif", "bmp", "gif", "tiff"])
def test_a_picture_that_is_cut_short_is_refused(extension):
    data = picture(moving_frames(1, 96, 96)[0], extension).data
    with pytest.raises(sf.BadDataError):
        codec.probe(data[: len(data) * 2 // 3])


def test_a_picture_of_absurd_size_is_refused_with_the_limit():
    png = bytearray(picture(np.zeros((4, 4), np.uint8)).data)
    png[16:24] = struct.pack(">II", 100_000, 100_000)
    png[29:33] = zlib.crc32(png[12:29]).to_bytes(4)
    at = JPEG.index(b"\xff\xc0") + 5
    for data in (bytes(png), JPEG[:at] + struct.pack(">HH", 60_000, 60_000) + JPEG[at + 4 :]):
        with pytest.raises(sf.BadDataError, match="limit of 178,956,970 pixels"):
            codec.probe(data)


@pytest.mark.parametrize(
    "array", [np.arange(6.0).reshape(2, 3).T, np.array(True), np.zeros((0, 4), ">u2"), np.array(["a", "bc"])]
)
def test_npy_is_read_as_numpy_reads_it(array):
    data = arrays.encode(array)
    decoded = arrays.decode(data)
    assert decoded.flags.writeable
    np.testing.assert_array_equal(decoded, np.load(io.BytesIO(data)), strict=True)


@pytest.mark.parametrize("extension", ["jpg", "webp"])
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_a_turned_picture_is_measured_and_checked_without_decoding(extension, monkeypatch):
    (exif := Image.Exif())[274] = 6
    data = picture(moving_frames(1, 64, 96)[0], extension, exif=exif).data
    assert codec.decode_rgb(data)[0].shape[:2] == (96, 64)
    monkeypatch.setattr(type(Image.open(io.BytesIO(data))), "load", None)
    assert codec.probe(data) == (96, 64)
    for length in range(0, len(data), 7):
        with pytest.raises(sf.BadDataError):
            codec.probe(data[:length])


def test_a_png_turned_by_imagemagicks_profile_is_indexed_upright():
    (exif := Image.Exif())[274] = 6
    text = PngImagePlugin.PngInfo()
    text.add_text("Raw profile type exif", f"\nexif\n{len(exif.tobytes())}\n{exif.tobytes().hex()}\n")
    data = picture(moving_frames(1, 64, 96)[0], pnginfo=text).data
    assert codec.probe(data) == codec.decode_rgb(data)[0].shape[:2] == (96, 64)


@pytest.mark.parametrize(
    ("mode", "extension", "options"),
    [
        ("L", "jpg", {}),
        ("CMYK", "jpg", {}),
        ("RGB", "jpg", {"progressive": True}),
        ("RGBA", "png", {}),
        ("LA", "png", {}),
    ],
)
def test_every_mode_gives_three_right_channels_under_any_name(tmp_path, mode, extension, options):
    image = Image.fromarray(moving_frames(1, 64, 96)[0]).convert(mode)
    content = picture(image, extension, **options)
    for loaded in load(tmp_path, [content._replace(extension=name) for name in ("JPG", "jpeg", "png")]):
        assert loaded.shape == (3, 64, 96)
        assert psnr(loaded.permute(1, 2, 0), image.convert("RGB")) > 28
