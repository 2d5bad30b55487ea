"""Timestamps, stream choice, and files that must be refused."""

import io
import json
import mmap
import struct
import tracemalloc
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardflow.codecs.video import decode, probe
from shardflow.codecs.video.timing import frame_timing
from shardflow.errors import BadDataError
from tests.videos import chunks_of, make_video, moving_frames, read_frames, remux

CLIP = make_video(24)
LAYOUTS = {
    "mp4": CLIP,
    "faststart": remux(CLIP, options={"moov_size": "4000"}),
    "fragments": remux(CLIP, options={"movflags": "frag_keyframe+empty_moov"}),
    **{name: make_video(24, container=name) for name in ("mkv", "avi", "flv", "ts")},
}


@pytest.mark.parametrize(
    ("name", "stream"), [("nasa_13013.mp4", 3), ("nasa_13013_rotated.mp4", 0), ("test_non_zero_start.mp4", 0)]
)
def test_times_match_the_published_ones(corpus, name, stream):
    folder = corpus / "videos/torchcodec"
    frames = json.loads((folder / f"{name}.stream{stream}.all_frames_info.json").read_text())
    times = np.array([float(frame["pts_time"]) for frame in frames])
    table = probe((folder / name).read_bytes())
    assert table.stream == stream
    assert table.times == pytest.approx(times - times[0], abs=2e-6)
    assert table.duration == pytest.approx(
        times[-1] - times[0] + float(frames[-1]["duration_time"]), abs=2e-6
    )


@pytest.mark.parametrize("container", ["mp4", "mkv", "flv", "ts", "avi"])
@pytest.mark.parametrize("rate", [30, Fraction(24000, 1001), Fraction(60000, 1001), Fraction(25, 2)])
def test_a_constant_rate_is_exact_despite_rounded_timestamps(container, rate):
    table = probe(make_video(20, 16, 16, fps=rate, container=container))
    assert table.fps == float(rate)
    assert np.array_equal(table.times, np.arange(20) / float(rate))
    assert table.duration == pytest.approx(20 / rate)


@given(st.integers(1, 120), st.booleans(), st.integers(100, 5000), st.integers(0, 10**6))
def test_millisecond_timestamps_snap_to_their_rate(whole, ntsc, count, start):
    rate = Fraction(whole * 1000, 1001 if ntsc else 1000)
    ticks = np.round(start + np.arange(count) * float(1000 / rate)).astype(np.int64)
    fps, _, uneven = frame_timing(ticks, count, Fraction(1, 1000), rate, 0)
    assert (fps, len(uneven)) == (float(rate), 0)


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts"])
def test_uneven_times_are_kept_and_start_at_zero(container):
    table = probe(remux(CLIP, container, retime=lambda seconds: 3 + seconds + max(0, seconds - 0.4)))
    even = np.arange(24) / 25
    assert table.times == pytest.approx(even + np.maximum(0, even - 0.4), abs=1e-3)
    assert table.times[-1] < table.duration <= table.times[-1] + 0.081
    assert table.fps == pytest.approx(24 / table.duration)


def test_a_header_that_claims_too_many_frames_is_ignored():
    data = bytearray(LAYOUTS["avi"])
    struct.pack_into("<I", data, data.index(b"strh") + 40, 450)
    with av.open(io.BytesIO(data)) as container:
        assert container.streams.video[0].frames == 450
    assert probe(data).num_frames == 24


def _with_cover(video):
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        cover = container.add_stream("mjpeg", 1, width=128, height=96, pix_fmt="yuvj420p")
        cover.disposition = av.stream.Disposition.attached_pic.value
        sound = container.add_stream("aac", 48000, layout="mono")
        stream = container.add_stream("mpeg4", 25, width=64, height=48) if video else None
        container.mux(cover.encode(av.VideoFrame.from_ndarray(moving_frames(1, 96, 128)[0])) + cover.encode())
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 2048), np.float32), "fltp", "mono")
        silence.sample_rate = 48000
        container.mux(sound.encode(silence) + sound.encode())
        if stream:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(moving_frames(1)[0])) + stream.encode())
    return file.getvalue()


def test_cover_art_is_not_video():
    assert probe(_with_cover(video=True)).size == (48, 64)
    with pytest.raises(BadDataError, match="no video stream"):
        probe(_with_cover(video=False))


@pytest.mark.parametrize(
    "data", [b"", b"\0" * 5000, b"just text\n" * 99, CLIP[:20], LAYOUTS["mkv"][:30]], ids=len
)
def test_other_bytes_are_refused(data):
    with pytest.raises(BadDataError):
        probe(data)


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile clip.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:1,\nclip.ts\n#EXT-X-ENDLIST\n",
    ],
)
def test_playlists_cannot_reach_other_files(playlist, tmp_path, monkeypatch):
    (tmp_path / "clip.ts").write_bytes(LAYOUTS["ts"])
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BadDataError, match="cannot be read as a video"):
        probe(playlist.encode())


def test_an_absurd_size_is_refused_with_the_limit():
    data = bytearray(CLIP)
    struct.pack_into(">HH", data, data.index(b"stsd") + 44, 60000, 60000)
    with pytest.raises(BadDataError, match="268,435,456"):
        probe(data)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_file_cut_short_is_refused(layout):
    data = LAYOUTS[layout]
    packets = probe(data).packets
    cuts = [offset + 7 for offset in packets["offset"][[0, 5, 15, 23]]]
    if layout != "ts":  # it has no way to show a cut between two packets
        cuts += packets["offset"][[9, 17]].tolist()
    for cut in cuts:
        with pytest.raises(BadDataError):
            probe(data[:cut])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_flipped_byte_in_any_packet_fails_its_checksum(layout):
    table = probe(LAYOUTS[layout])
    for frame, (offset, size, _, _) in enumerate(table.packets[table.frame_packets].tolist()):
        data = bytearray(LAYOUTS[layout])
        data[offset + (size // 2 if table.direct else 187)] ^= 4
        with pytest.raises(BadDataError, match="checksum"):
            read_frames(table, [frame], bytes(data))


def test_a_short_chunk_is_an_error():
    table, frames = probe(CLIP), np.array([5])
    with pytest.raises(BadDataError, match="checksum"):
        list(decode(table, frames, [chunks_of(table, frames, CLIP)[0][:-1]]))


def test_damage_from_before_indexing_is_an_error_when_decoded():
    data = bytearray(CLIP)
    offset, size, _, _ = probe(CLIP).packets[probe(CLIP).entry_packets[1]].tolist()
    data[offset + 20 : offset + size] = b"\xff" * (size - 20)
    table = probe(data)
    with pytest.raises(BadDataError, match=r"[Ff]rame 10"):
        read_frames(table, [10], bytes(data))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_random_damage_gives_frames_or_a_data_error(layout):
    rng = np.random.default_rng(0)
    refused = 0
    for _ in range(60):
        data = np.frombuffer(LAYOUTS[layout], np.uint8).copy()
        data[rng.integers(0, len(data), 12)] = rng.integers(0, 256, 12)
        try:
            table = probe(data.tobytes())
            assert (np.diff(table.times) >= 0).all()
            pictures = read_frames(table, range(table.num_frames), data.tobytes())
            assert {picture.shape for picture in pictures} == {(3, *table.size)}
        except BadDataError:
            refused += 1
    assert refused


def test_a_mapped_file_is_not_copied_and_can_be_closed_after_an_error(tmp_path):
    path = tmp_path / "padded.mp4"
    with path.open("w+b") as file:
        file.write(CLIP + struct.pack(">I4s", 200_000_000, b"free"))
        file.truncate(len(CLIP) + 200_000_000)
        with mmap.mmap(file.fileno(), 0) as mapped:
            tracemalloc.start()
            assert probe(mapped).num_frames == 24
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
        assert peak < 2_000_000
        with pytest.raises(BadDataError), mmap.mmap(file.fileno(), len(CLIP) - 9) as mapped:
            probe(mapped)
