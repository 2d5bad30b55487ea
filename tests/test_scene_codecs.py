from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from shardflow.codecs import colmap, lz4, picture, png
from shardflow.codecs.registry import inflate
from shardflow.errors import BadDataError
from tests.datasets import picture as encoded
from tests.datasets import plain
from tests.scenes import cameras_of, unzipped, zipped


def fast_png(data, company):
    with mock.patch.object(png.this_thread, "has_company", company):
        return png.decode(data, picture.MAX_PIXELS)


@given(
    st.integers(1, 20),
    st.integers(1, 20),
    st.sampled_from([((), np.uint8), ((), np.uint16), ((3,), np.uint8), ((4,), np.uint8)]),
    st.booleans(),
)
def test_the_fast_png_path_gives_the_stored_values(height, width, form, company):
    channels, dtype = form
    values = np.random.default_rng(0).integers(0, 65536, (height, width, *channels)).astype(dtype)
    decoded = fast_png(encoded(values).data, company)
    assert decoded.dtype == dtype
    assert np.array_equal(decoded, np.atleast_3d(values))


@pytest.mark.parametrize("read", [picture.decode_values, lambda data: picture.decode_rgb(data)[0][..., :3]])
def test_both_png_decoders_agree_on_every_kind_of_png(corpus, monkeypatch, read):
    def results():
        for path in sorted(corpus.glob("images/pngsuite/**/*.png")):
            try:
                yield plain(read(path.read_bytes()))
            except BadDataError:
                yield None

    alone = list(results())
    monkeypatch.setattr(png.this_thread, "has_company", True)
    assert list(results()) == alone
    assert sum(map(bool, alone)) > 20


def test_a_transparent_colour_or_an_orientation_is_read_as_pillow_reads_it():
    values = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
    assert np.array_equal(picture.decode_values(encoded(values, transparency=(0, 1, 2)).data), values)
    (exif := Image.Exif())[0x0112] = 3
    (xmp := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", 'tiff:Orientation="3"')
    for options in ({"exif": exif}, {"pnginfo": xmp}):
        assert np.array_equal(picture.decode_values(encoded(values, **options).data), values[::-1, ::-1])


@given(st.integers(0, 400), st.integers(1, 255), st.booleans(), st.booleans())
def test_a_damaged_png_never_takes_the_fast_path(at, flip, cut, company):
    data = bytearray(encoded(np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8)).data)
    data[at] ^= flip
    if cut:
        with pytest.raises(BadDataError):
            picture.decode_values(bytes(data[:at]))
    assert fast_png(bytes(data), company) is None


@pytest.mark.parametrize("company", [False, True])
def test_a_png_with_fewer_rows_than_it_states_never_takes_the_fast_path(company):
    short, tall = (encoded(np.ones((rows, 12, 3), np.uint8)).data for rows in (11, 12))
    assert fast_png(tall[:33] + short[33:], company) is None


@given(st.binary(max_size=50), st.integers(0, 5000))
def test_lz4_frames_are_standard_both_ways(piece, times):
    frame = lz4.compress(data := piece * times)
    assert pa.input_stream(pa.py_buffer(frame), compression="lz4").read() == data
    assert bytes(inflate(frame, "lz4")) == data
    assert bytes(inflate(frame + frame, "lz4")) == data + data
    assert bytes(inflate(pa.compress(data, "lz4", asbytes=True), "lz4")) == data


def test_an_lz4_frame_that_is_cut_or_overstates_its_size_is_refused():
    frame = lz4.compress(bytes(range(256)) * 100)
    with pytest.raises(BadDataError):
        inflate(frame[:-20], "lz4")
    with pytest.raises(BadDataError, match="limit of 4 GiB"):
        inflate(frame[:6] + (1 << 40).to_bytes(8, "little") + frame[14:], "lz4")


def scaled(x, y):
    return lambda size: (np.diag([x, y, 1.0]), (round(size[0] * y), round(size[1] * x)))


@pytest.mark.parametrize(
    "camera, expected",
    [
        ("SIMPLE_RADIAL 80 40 100 40 20 0.1", "OPENCV 40 10 50.0 25.0 20.0 5.0 0.1 0.0 0.0 0.0"),
        ("RADIAL_FISHEYE 80 40 100 40 20 0.1 0.2", "OPENCV_FISHEYE 40 10 50.0 25.0 20.0 5.0 0.1 0.2 0.0 0.0"),
        ("FOV 80 40 100 80 40 20 0.5", "FOV 40 10 50.0 20.0 20.0 5.0 0.5"),
    ],
)
def test_a_stretched_camera_keeps_its_distortion(camera, expected):
    pose = "1 0 0 0 0 0 0 7"
    images = f"1 {pose} no points.jpg\r\n\r\n2 {pose} b.jpg\r\n8 4 -1 16 8 3"
    archive = zipped({"sparse/cameras.txt": f"7 {camera}\r\n", "sparse/images.txt": images})
    assert unzipped(colmap.moved(archive, scaled(0.5, 0.25))) == {
        "sparse/cameras.txt": f"7 {expected}\n",
        "sparse/images.txt": f"1 {pose} no points.jpg\n\n2 {pose} b.jpg\n4.0000 1.0000 -1 8.0000 2.0000 3\n",
    }
    assert colmap.moved(archive, scaled(1, 1)) == archive


def test_a_real_model_is_scaled(corpus):
    folder = corpus / "scenes/kapture-maupertuis/reconstruction"
    archive = zipped({path.name: path.read_text() for path in folder.iterdir()})
    before, after = cameras_of(archive), cameras_of(moved := colmap.moved(archive, scaled(0.5, 0.25)))
    assert len(after) == 4
    for name, (size, matrix, point) in after.items():
        assert size == (270, 960)
        assert matrix == pytest.approx(np.diag([0.5, 0.25, 1]) @ before[name][1])
        assert point == pytest.approx(before[name][2] * [0.5, 0.25], abs=1e-4)
    assert unzipped(moved)["points3D.txt"] == unzipped(archive)["points3D.txt"]
