"""Random access gives the frames of a sequential decode, whatever the codec and container."""

import io
import multiprocessing
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import av
import msgpack
import numpy as np
import psutil
import pytest

from shardflow.codecs.video import EXTENSIONS, VideoTable, decode, encode, probe
from shardflow.errors import BadDataError, UsageError
from tests.videos import chunks_of, make_video, moving_frames, read_frames, remux, sequential_frames

COUNT = 40
CODECS = {
    "h264": {"options": {"x264-params": "b-adapt=0:scenecut=0"}, "gop": 10},
    "h264 no b": {"options": {"bf": "0"}},
    "h264 open": {"options": {"x264-params": "open-gop=1:b-adapt=0:scenecut=0"}},
    "h264 refresh": {"options": {"x264-params": "intra-refresh=1:scenecut=0"}},
    "h264 interlaced": {"options": {"x264-params": "interlaced=1"}},
    "h264 headers": {"options": {"x264-params": "repeat-headers=1"}},
    "hevc": {"codec": "libx265", "options": {"x265-params": "open-gop=0:b-adapt=0:scenecut=0"}},
    "hevc open": {"codec": "libx265", "options": {"x265-params": "open-gop=1:b-adapt=0:scenecut=0"}},
    "hevc layers": {"codec": "libx265", "options": {"x265-params": "open-gop=0:b-adapt=0:temporal-layers=3"}},
    "vp8": {"codec": "libvpx", "container": "webm"},
    "vp9": {
        "codec": "libvpx-vp9",
        "container": "webm",
        "gop": 20,
        "options": {
            "auto-alt-ref": "1",
            "lag-in-frames": "25",
            "b": "20k",
            "deadline": "realtime",
            "cpu-used": "5",
        },
    },
    "av1": {"codec": "libsvtav1", "gop": 16, "height": 64, "options": {"preset": "11"}},
    "mpeg4": {"codec": "mpeg4", "options": {"bf": "2"}},
    "mpeg2": {"codec": "mpeg2video", "options": {"bf": "2"}},
    "mjpeg": {"codec": "mjpeg", "pix_fmt": "yuvj420p", "container": "avi"},
    "ffv1": {"codec": "ffv1", "container": "mkv"},
}
FILES = [
    *((codec, None) for codec in CODECS),
    *(("h264", each) for each in ("mp4", "fragments", "mov", "matroska", "flv", "mpegts")),
    *(("h264 open", each) for each in ("matroska", "mpegts")),
    *(("hevc open", each) for each in ("matroska", "mpegts")),
    *(("mpeg2", each) for each in ("matroska", "mpegts")),
    ("vp9", "webm"),
    ("vp9", "mp4"),
    ("av1", "matroska"),
    ("mjpeg", "mov"),
]


@cache
def video(codec, container=None):
    """A generated file. Naming a container remuxes it, with audio interleaved."""
    if container is None:
        return make_video(COUNT, **CODECS[codec])
    if container == "fragments":
        return remux(video(codec), options={"movflags": "frag_keyframe+empty_moov"}, audio=True)
    return remux(video(codec), container, audio=True)


def assert_random_access_is_sequential(data, *, singles=COUNT, clips=6):
    expected = sequential_frames(data)
    packed = msgpack.packb(probe(data).pack())
    table = VideoTable.unpack(msgpack.unpackb(packed))
    assert (table.num_frames, table.size) == (len(expected), expected[0].shape[1:])
    rng = np.random.default_rng(0)
    count = table.num_frames
    requests = [[frame] for frame in rng.permutation(count)[:singles]]
    requests += [np.unique(rng.integers(0, count, 6)) for _ in range(clips)] + [range(count)]
    for frames in requests:
        for number, picture in zip(frames, read_frames(table, frames, data), strict=True):
            assert np.array_equal(picture, expected[number]), f"frame {number} of {frames}"
    return table


@pytest.mark.parametrize(("codec", "container"), FILES)
def test_random_access_equals_sequential_decode(codec, container):
    table = assert_random_access_is_sequential(video(codec, container))
    assert (table.num_frames, table.fps) == (COUNT, 25)
    assert np.array_equal(table.times, np.arange(COUNT) / 25)
    assert table.entry_packets[-1] >= COUNT // 2, "late frames must not be decoded from the start"
    assert (table.ranges(np.array([0])) is None) == (container == "mpegts")


@pytest.mark.parametrize(
    ("codec", "container"),
    [
        ("h264", "avi"),
        ("mpeg4", "avi"),
        ("mpeg2", "mpeg"),
        ("mpeg2", "mxf"),
        ("mpeg4", "asf"),
        ("vp8", "ogg"),
    ],
)
def test_containers_with_poor_timestamps_keep_frames_in_order(codec, container):
    table = assert_random_access_is_sequential(make_video(COUNT, **CODECS[codec] | {"container": container}))
    assert (table.num_frames, table.fps) == (COUNT, 25)
    assert np.array_equal(table.times, np.arange(COUNT) / 25)


def test_the_vp9_file_has_hidden_reference_frames():
    with av.open(io.BytesIO(video("vp9"))) as container:
        assert any(bytes(each)[-1] >> 5 == 0b110 for each in container.demux() if each.size)  # a superframe


def test_an_avi_with_audio_is_read_in_parts():
    assert assert_random_access_is_sequential(video("mjpeg", "avi")).direct


def test_corpus_videos_equal_sequential_decode(corpus):
    paths = [path for path in sorted((corpus / "videos").rglob("*")) if path.suffix[1:] in EXTENSIONS]
    assert len(paths) > 30
    for path in paths:
        data = path.read_bytes()
        table = probe(data)
        frames = np.unique(np.random.default_rng(0).integers(table.num_frames // 2, table.num_frames, 5))
        pictures = dict(zip(frames.tolist(), read_frames(table, frames, data), strict=True))
        with av.open(path) as container:
            for number, frame in enumerate(container.decode(container.streams.best("video"))):
                if number in pictures:
                    expected = np.rot90(frame.to_ndarray(format="rgb24"), frame.rotation // 90)
                    assert np.array_equal(pictures[number].transpose(1, 2, 0), expected), (path.name, number)
        assert table.num_frames == number + 1, path.name


@pytest.mark.parametrize("codec", ["h264", "h264 open", "hevc", "mpeg4"])
def test_frames_cut_by_an_edit_list_are_not_counted(codec):
    data = remux(video(codec), retime=lambda seconds: seconds - 5 / 25)
    table = assert_random_access_is_sequential(data)
    assert (table.num_frames, len(table.packets), table.times[0]) == (COUNT - 5, COUNT, 0)


def test_a_stream_that_starts_inside_an_open_gop_loses_its_leading_frames():
    skip = int(probe(video("hevc open")).entry_packets[1])
    table = assert_random_access_is_sequential(remux(video("hevc open"), "matroska", skip=skip))
    assert table.num_frames < len(table.packets)


def test_reordered_frames_with_decoding_order_timestamps_are_numbered_by_decoding():
    data = video("h264").replace(b"ctts", b"free").replace(b"edts", b"free")
    assert assert_random_access_is_sequential(data).num_frames == COUNT


def test_parameter_sets_that_change_midway_do_not_leak_between_reads():
    options = [{"x264-params": f"repeat-headers=1:cabac={cabac}", "bf": "0"} for cabac in (0, 1)]
    first, second = (make_video(16, options=each, container="ts") for each in options)
    second = remux(
        second, "mpegts", retime=lambda t: t + 1, options={"mpegts_flags": "initial_discontinuity"}
    )
    assert assert_random_access_is_sequential(remux(first + second, "matroska")).num_frames == 32


def test_false_keyframe_flags_are_not_trusted():
    data = video("mpeg4").replace(b"stss", b"free")  # without this box every packet claims to be a keyframe
    assert len(assert_random_access_is_sequential(data).entry_packets) < COUNT // 4


def test_a_palette_that_only_the_demuxer_knows_is_used():
    file = io.BytesIO()
    palette = np.random.default_rng(0).integers(0, 256, (256, 4), np.uint8)
    with av.open(file, "w", "avi") as container:
        stream = container.add_stream("rawvideo", 25, width=64, height=48, pix_fmt="pal8")
        for picture in moving_frames(6):
            container.mux(
                stream.encode(av.VideoFrame.from_ndarray((picture[..., 0].copy(), palette), "pal8"))
            )
    assert_random_access_is_sequential(file.getvalue())


def test_a_stream_that_changes_size_is_scaled_to_the_first():
    large = make_video(8, container="ts")
    small = remux(make_video(8, 24, 32), "mpegts", retime=lambda seconds: seconds + 1)
    # Transport packets count to 16 per stream; the flag tells the demuxer that the count restarts.
    small = remux(small, "mpegts", options={"mpegts_flags": "initial_discontinuity"})
    table = probe(large + small)
    pictures = read_frames(table, [2, 10], large + small)
    assert (table.num_frames, pictures[1].shape) == (16, (3, 48, 64))
    assert np.abs(pictures[1].mean((1, 2)) - sequential_frames(small)[2].mean((1, 2))).max() < 3


def test_ranges_run_from_an_entry_point_to_the_last_packet_needed():
    data = make_video(COUNT, gop=10, options={"bf": "0", "sc_threshold": "0"})
    with av.open(io.BytesIO(data)) as container:
        spans = [(each.pos, each.pos + each.size) for each in container.demux() if each.size]
    table = probe(data)
    assert table.ranges(np.array([12, 14, 31])) == [
        (spans[10][0], spans[14][1]),
        spans[30][:1] + spans[31][1:],
    ]
    assert table.ranges(np.array([19, 20])) == [(spans[10][0], spans[20][1])]
    assert table.ranges(np.array([], int)) == []
    for outside in (-1, COUNT):
        with pytest.raises(UsageError, match="use 0 to 39"):
            table.ranges(np.array([outside]))


@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_unwanted_non_reference_packets_are_never_touched(codec):
    data = bytearray(video(codec))
    table = probe(data)
    dropped = table.packets["droppable"]
    assert dropped.sum() > COUNT // 4
    for offset in table.packets["offset"][dropped]:
        data[offset] ^= 0xFF
    frames = np.flatnonzero(~dropped[table.frame_packets])
    expected = np.stack(sequential_frames(video(codec)))[frames]
    assert np.array_equal(read_frames(table, frames, bytes(data)), expected)


def test_a_long_video_costs_no_more_to_plan_than_a_short_one():
    short = probe(video("h264"))
    count = 1_000_000
    numbers = np.arange(count, dtype="<u4")
    long = replace(
        short,
        packets=np.resize(short.packets, count),
        frame_packets=numbers,
        entry_packets=numbers[::10],
        entry_frames=numbers[::10],
    ).pack()
    tracemalloc.start()
    VideoTable.unpack(long).ranges(np.arange(8) * 4 + 900_000)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 20_000


def test_the_table_is_small_and_repeatable():
    data = make_video(500, 16, 16, gop=50)
    packed = msgpack.packb(probe(data).pack())
    assert packed == msgpack.packb(probe(memoryview(data)).pack())
    assert len(packed) < 22 * 500


def test_reused_decoders_survive_errors_and_abandoned_or_interleaved_reads():
    first, second = (make_video(COUNT, seed=seed) for seed in (1, 2))
    tables = probe(first), probe(second)
    assert tables[0].codec == tables[1].codec
    frames = np.arange(1, COUNT, 3)
    next(decode(tables[0], frames, chunks_of(tables[0], frames, first)))
    damaged = bytearray(first)
    damaged[tables[0].packets["offset"][tables[0].frame_packets[4]]] ^= 1
    with pytest.raises(BadDataError):
        read_frames(tables[0], frames, bytes(damaged))
    readers = [
        decode(t, frames, chunks_of(t, frames, d)) for t, d in zip(tables, (first, second), strict=True)
    ]
    expected = sequential_frames(first), sequential_frames(second)
    for (number, one), (_, other) in zip(*readers, strict=True):
        assert np.array_equal([one, other], [expected[0][number], expected[1][number]])


def _clip(start):
    data = video("h264")
    return np.stack(read_frames(probe(data), range(start, COUNT, 7), data, (20, 30)))


def test_threads_and_forked_processes_give_the_same_pixels():
    starts = list(range(30))
    expected = [_clip(start) for start in starts]
    with multiprocessing.get_context("fork").Pool(1) as processes, ThreadPoolExecutor(6) as threads:
        for clips in (processes.map(_clip, starts), threads.map(_clip, starts)):
            assert all(map(np.array_equal, clips, expected))


def test_memory_levels_off_over_many_different_videos():
    def read_many(widths):
        for width in widths:
            data = encode(np.zeros((2, 256, width, 3), np.uint8), fps=25, options={"preset": "ultrafast"})
            read_frames(probe(data), [1], data, (100, width // 2))
        return psutil.Process().memory_info().rss

    settled = read_many(range(700, 600, -2))
    assert read_many(range(600, 300, -2)) - settled < 20e6
