"""Prove entry points by decoding from them. A keyframe flag alone promises too little."""

import av
import numpy as np
from xxhash import xxh3_64

from shardflow.codecs.video.decode import decode_all, new_decoder, read_packets
from shardflow.codecs.video.pixels import plane_rows
from shardflow.codecs.video.table import NUMBER, VideoTable
from shardflow.errors import BadDataError

# Reaching a packet whose place in the file is unknown means demuxing all before it, for every proof.
_MAX_UNPLACED_ENTRIES = 32


def fingerprint(frame: av.VideoFrame) -> int:
    """A hash of the visible pixels and of the tags that decide their colours."""
    layout = frame.format
    digest = xxh3_64(f"{layout.name} {frame.colorspace} {frame.color_range}".encode())
    if layout.is_planar:
        sample_bytes = (layout.components[0].bits + 7) // 8
        for plane in frame.planes:
            digest.update(plane_rows(plane, plane.width * sample_bytes).tobytes())
    else:
        digest.update(frame.to_ndarray(format="rgb24", threads=1).tobytes())
    return digest.intdigest()


def prove_entries(
    table: VideoTable, data: memoryview, keyframes: list[int], fingerprints: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """The packets where decoding can start, and the frame from which each gives the sequential pixels.

    It works backwards, as an entry point serves only the frames before those of the next.
    """
    placed = [packet for packet in keyframes if table.packets.item(packet)[0] >= 0]
    candidates = placed or keyframes[:: len(keyframes) // _MAX_UNPLACED_ENTRIES + 1]
    reach = np.maximum.accumulate(table.frame_packets)
    entries: list[tuple[int, int]] = []
    end, latest = table.num_frames, len(table.packets)
    for start in sorted({0, *candidates}, reverse=True):
        if start > latest or not end:
            continue
        stop = int(reach[end - 1]) + 1 + table.overrun
        seen = _fingerprints(table, data, start, stop)
        first = end
        while first and seen.get(table.frame_packets.item(first - 1)) == fingerprints[first - 1]:
            first -= 1
        if first < end:
            entries.append((start, first))
            end = first
        else:  # go twice as far back, so that a stream of false keyframes is still indexed in linear time
            latest = max(0, start - (stop - start))
    if end:
        raise BadDataError(
            f"Frame {end - 1} of the video decodes differently each time; re-encode the video."
        )
    packets, frames = np.array(entries[::-1], NUMBER).T
    return packets.copy(), frames.copy()


def _fingerprints(table: VideoTable, data: memoryview, start: int, stop: int) -> dict[int | None, int]:
    packets = read_packets(table, start, stop, range(start, stop), data)
    try:
        frames = decode_all(new_decoder(table.codec), packets)
        return {frame.pts: fingerprint(frame) for frame in frames}
    except (av.FFmpegError, BadDataError):
        return {}
