"""Colours, orientation and scaling of decoded frames, and what the encoder writes."""

import io

import av
import numpy as np
import pytest
import torch

from shardflow.codecs.video import encode, probe
from shardflow.errors import UsageError
from tests.videos import make_video, moving_frames, read_frames, remux, sequential_frames

BARS = np.array([[r, g, b] for r in (20, 200) for g in (20, 200) for b in (20, 200)])
BT709, UNSPECIFIED, BT601 = 1, 2, 6
LIMITED, FULL = 1, 2


def bars_video(matrix, color_range, *, tagged, codec="libx264", container="mp4"):
    """Colour bars, turned into YUV by the standards' formulas and stored without loss."""
    kr, kb = (0.2126, 0.0722) if matrix == BT709 else (0.299, 0.114)
    luma = BARS @ [kr, 1 - kr - kb, kb]
    blue, red = (BARS[:, 2] - luma) / (2 - 2 * kb), (BARS[:, 0] - luma) / (2 - 2 * kr)
    if color_range == LIMITED:
        luma, blue, red = 16 + luma * 219 / 255, blue * 224 / 255, red * 224 / 255
    planes = [np.tile(luma.repeat(32), 32), *(np.tile(each.repeat(16), 16) + 128 for each in (blue, red))]
    frame = av.VideoFrame.from_ndarray(
        np.concatenate(planes).round().astype(np.uint8).reshape(48, 256), "yuv420p"
    )
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream(codec, 25, {"qp": "1"}, width=256, height=32)
        if tagged:
            stream.codec_context.colorspace, stream.codec_context.color_range = matrix, color_range
        output.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()


def bars_error(data, size):
    (picture,) = read_frames(probe(data), [0], data, size)
    step = picture.shape[2] // 8
    return np.abs(picture[:, 4, step // 2 :: step].T - BARS).max()


@pytest.mark.parametrize("size", [None, (12, 104)])
@pytest.mark.parametrize("color_range", [LIMITED, FULL])
@pytest.mark.parametrize("matrix", [BT601, BT709])
class TestColourBars:
    def test_tags_in_the_stream(self, matrix, color_range, size):
        assert bars_error(bars_video(matrix, color_range, tagged=True), size) <= 3

    def test_tags_in_the_container_alone(self, matrix, color_range, size):
        data = bars_video(matrix, color_range, tagged=False)
        tags = {"colorspace": matrix, "color_range": color_range, "color_primaries": 1, "color_trc": 1}
        for container in ("mp4", "matroska"):
            assert bars_error(remux(data, container, tags=tags), size) <= 3

    def test_untagged_video_is_read_as_limited_bt601(self, matrix, color_range, size):
        error = bars_error(bars_video(matrix, color_range, tagged=False), size)
        assert (error <= 3) == ((matrix, color_range) == (BT601, LIMITED))


@pytest.mark.parametrize("codec", ["libx264", "mpeg4"])
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_frames_come_out_upright(degrees, mirrored, codec):
    plain = make_video(4, codec=codec)
    data = remux(plain, display=(degrees, mirrored))
    expected = np.rot90(sequential_frames(plain)[2], degrees // 90, (1, 2))[..., :: -1 if mirrored else 1]
    table = probe(data)
    assert table.size == expected.shape[1:]
    assert np.array_equal(read_frames(table, [2], data)[0], expected)
    (half,) = read_frames(table, [2], data, (table.size[0] // 2, table.size[1] // 2))
    assert np.abs(half - expected[:, ::2, ::2].astype(int)).mean() < 12


@pytest.mark.parametrize("width", [*range(34, 50, 2), 854])
def test_every_column_is_converted_at_any_width(width):
    data = make_video(1, 18, width)
    assert np.array_equal(read_frames(probe(data), [0], data), sequential_frames(data))


@pytest.mark.parametrize(
    ("codec", "container", "pix_fmt", "options"),
    [
        ("ffv1", "mkv", "bgr0", {}),
        ("ffv1", "mkv", "gray", {}),
        ("ffv1", "avi", "gray", {}),
        ("libx264rgb", "mp4", "rgb24", {"qp": "0"}),
        ("libx264", "mp4", "gray", {"qp": "0"}),
        ("png", "mov", "rgb24", {}),
        ("png", "mov", "gray", {}),
        ("rawvideo", "avi", "bgr24", {}),
    ],
)
def test_lossless_video_is_bit_exact(codec, container, pix_fmt, options):
    frames = np.random.default_rng(0).integers(0, 256, (5, 30, 42, 3), np.uint8)
    if pix_fmt == "gray":
        frames[:] = frames[..., :1]
    given = frames[..., 0].copy() if pix_fmt == "gray" else frames
    data = encode(given, fps=10, codec=codec, container=container, pix_fmt=pix_fmt, options=options)
    assert np.array_equal(read_frames(probe(data), [1, 4], data), frames[[1, 4]].transpose(0, 3, 1, 2))


@pytest.mark.parametrize("name", ["sam2/01_dog.mp4", "sam2/03_blocks.mp4", "vace/videos/test2.mp4"])
def test_scaling_while_decoding_is_close_to_resizing_afterwards(corpus, name):
    data = (corpus / "videos" / name).read_bytes()
    table = probe(data)
    native = torch.from_numpy(np.stack(read_frames(table, [3], data))).float()
    for size in [(126, 224), (225, 225), (63, 111), (480, 854), (800, 1400)]:
        expected = torch.nn.functional.interpolate(native, size, mode="bilinear", antialias=True).numpy()
        error = np.mean((read_frames(table, [3], data, size) - expected) ** 2)
        assert 10 * np.log10(255**2 / error) > 35, size


@pytest.mark.parametrize(
    ("codec", "container", "pix_fmt"),
    [
        ("libx264", "mp4", "yuv420p"),
        ("libx265", "mkv", "yuv420p10le"),
        ("libvpx-vp9", "webm", "yuv444p"),
        ("mpeg4", "avi", "yuv420p"),
        ("mjpeg", "avi", "yuvj420p"),
    ],
)
def test_encoding_is_repeatable_and_keeps_colours(codec, container, pix_fmt):
    frames = np.tile(BARS.repeat(32, 0).astype(np.uint8), (2, 32, 1, 1))
    first, second = (encode(frames, fps=25, codec=codec, container=container, pix_fmt=pix_fmt) for _ in "12")
    assert first == second
    assert bars_error(first, None) <= 4


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        ([], "no frames"),
        (moving_frames(1, 15, 15), "even sides"),
        ([*moving_frames(1), *moving_frames(1, 16, 16)], "one size"),
    ],
)
def test_frames_that_cannot_be_encoded_are_refused(frames, message):
    with pytest.raises(UsageError, match=message):
        encode(frames, fps=25)


@pytest.mark.parametrize("codec", ["libvpx", "no such codec"])
def test_a_codec_that_the_container_cannot_hold_is_refused(codec):
    with pytest.raises(UsageError, match=f"{codec} into flv"):
        encode(moving_frames(1), fps=25, codec=codec, container="flv")
