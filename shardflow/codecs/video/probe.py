"""Index one video: from its headers where they prove enough, otherwise by decoding it."""

from fractions import Fraction
from mmap import mmap

import av
import numpy as np

from shardflow.codecs.video.container import DECODER_OPTIONS, open_container
from shardflow.codecs.video.decode import decode_all, padded_packet
from shardflow.codecs.video.entries import fingerprint, prove_entries
from shardflow.codecs.video.packets import PacketList
from shardflow.codecs.video.pixels import orientation_of
from shardflow.codecs.video.table import NUMBER, Codec, VideoTable
from shardflow.codecs.video.timing import frame_timing
from shardflow.errors import BadDataError

_MATROSKA = b"\x1a\x45\xdf\xa3"
# In this H.264 profile FFmpeg works around old x264 bugs, for which it must have seen the first packet.
_HIGH_444 = b"\xf4"


def probe(data: bytes | memoryview | mmap) -> VideoTable:
    """Index the best video stream of a file's bytes."""
    with memoryview(data) as view:  # released even on an error, so that the caller can close its mmap
        try:
            return _from_headers(view) or _by_decoding(view)
        except av.FFmpegError as error:
            raise BadDataError(f"The file cannot be read as a video: {error.strerror}.") from None


def _from_headers(data: memoryview) -> VideoTable | None:
    """Index H.264 or HEVC with true timestamps and only IDR keyframes, or return None."""
    if data[4:8] != b"ftyp" and data[:4] != _MATROSKA:
        return None
    with open_container(data, headers_only=True) as container:
        if len(container.streams.video) != 1:  # FFmpeg ranks streams by what its own probing finds
            return None
        packets = PacketList(container, data)
        nal, decoder = packets.nal, packets.stream.codec_context
        if not nal or not nal.plain or (not nal.hevc and nal.extradata[1:2] == _HIGH_444):
            return None
        scan = packets.scan()
        opening = next(scan, None)
        for _ in scan:
            pass
        entries = np.flatnonzero(nal.idr)
        if not (opening and nal.plain and nal.idr[0] and packets.direct) or None in packets.pts:
            return None
        if not set(packets.keyframes) <= set(entries.tolist()):
            return None

        # Only a frame tells the true size and the rotation.
        decoder.options = dict(DECODER_OPTIONS)
        codec = _codec(decoder)
        first = next(decode_all(decoder, [padded_packet(opening)]), None)
        order = _display_order(np.array(packets.pts), entries)
        if first is None or first.is_corrupt or first.interlaced_frame or order is None:
            return None
        depth = int((order - np.arange(len(order))).max())
        if not depth and (nal.has_b_slices or (nal.hevc and decoder.reorder_depth)):
            return None  # the frames may be reordered, though their timestamps are not
        shown = order[~np.isin(order, packets.hidden)] if packets.hidden else order
        table = _table(packets, codec._replace(reorder_depth=depth), first, shown, closed=True)
        table.entry_packets = entries.astype(NUMBER)
        table.entry_frames = (entries - np.searchsorted(packets.hidden, entries)).astype(NUMBER)
        return table


def _display_order(pts: np.ndarray, entries: np.ndarray) -> np.ndarray | None:
    """The packets by timestamp, unless two share one or a frame is shown across an entry point."""
    order = np.argsort(pts, kind="stable")
    is_closed = (np.maximum.accumulate(order)[entries[1:] - 1] < entries[1:]).all()
    return order if is_closed and np.diff(pts[order]).all() else None


def _by_decoding(data: memoryview) -> VideoTable:
    with open_container(data) as container:
        packets = PacketList(container, data)
        decoder = packets.stream.codec_context
        decoder.options = dict(DECODER_OPTIONS)
        codec = _codec(decoder)
        first = None
        fingerprints: dict[int, int] = {}  # by packet, in display order
        for frame in decode_all(decoder, packets.scan()):
            if frame.is_corrupt or frame.pts is None or frame.pts in fingerprints:
                raise BadDataError(f"Frame {len(fingerprints)} of the video is damaged; re-encode the video.")
            first = first or frame
            fingerprints[frame.pts] = fingerprint(frame)
        codec = codec._replace(reorder_depth=decoder.reorder_depth)
        table = _table(packets, codec, first, np.array(list(fingerprints)), closed=False)
    table.entry_packets, table.entry_frames = prove_entries(
        table, data, packets.keyframes, list(fingerprints.values())
    )
    return table


def _codec(decoder: av.VideoCodecContext) -> Codec:
    return Codec(
        decoder.name,
        decoder.codec_tag,
        decoder.extradata or b"",
        decoder.width,
        decoder.height,
        decoder.pix_fmt or "",
        decoder.bits_per_coded_sample,
        decoder.colorspace,
        decoder.color_range,
        decoder.reorder_depth,
    )


def _table(
    packets: PacketList, codec: Codec, first: av.VideoFrame | None, shown: np.ndarray, *, closed: bool
) -> VideoTable:
    """A table whose only entry point is the start. `shown` holds each frame's packet."""
    if first is None or not len(shown):
        raise BadDataError("The video has no frames.")
    stream = packets.stream
    tick, rate = stream.time_base or 1, stream.average_rate or stream.guessed_rate or 0
    fps, duration, uneven_times = frame_timing(
        _timestamps(packets, shown.tolist()),
        len(shown),
        Fraction(tick.numerator, tick.denominator),
        Fraction(rate.numerator, rate.denominator),
        packets.durations[shown[-1]],
    )
    orientation = orientation_of(first)
    overrun = int(len(shown) + len(packets.hidden) < len(packets))
    return VideoTable(
        size=(first.width, first.height) if orientation.transpose else (first.height, first.width),
        fps=fps,
        duration=duration,
        stream=stream.index,
        codec=codec,
        orientation=orientation,
        direct=packets.direct,
        closed=closed,
        overrun=overrun,
        packets=packets.rows(may_drop=not overrun),
        frame_packets=shown.astype(NUMBER),
        entry_packets=np.zeros(1, NUMBER),
        entry_frames=np.zeros(1, NUMBER),
        uneven_times=uneven_times,
    )


def _timestamps(packets: PacketList, shown: list[int]) -> np.ndarray | None:
    """The frames' own timestamps or, where those are missing or out of order as in AVI, the decoding ones."""
    for stamps in (
        [packets.pts[packet] for packet in shown],
        [packets.dts[packet] for packet in sorted(shown)],
    ):
        if None not in stamps and (np.diff(ticks := np.array(stamps)) >= 0).all():
            return ticks
    return None
