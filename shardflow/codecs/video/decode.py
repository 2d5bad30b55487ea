"""Decode chosen frames by feeding their packets straight to a decoder."""

import threading
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import chain, islice

import av
import numpy as np

from shardflow.codecs.video.container import DECODER_OPTIONS, demux, open_container
from shardflow.codecs.video.pixels import to_rgb
from shardflow.codecs.video.table import Codec, Run, VideoTable, checksum
from shardflow.errors import BadDataError

_IDLE_DECODERS = 4


class _Idle(threading.local):
    """A thread's decoders that no run is using, oldest first. They own no threads, so they survive a fork."""

    def __init__(self) -> None:
        self.decoders: dict[Codec, av.VideoCodecContext] = {}


_idle = _Idle()


def decode(
    table: VideoTable,
    frames: np.ndarray,
    chunks: Sequence[bytes | memoryview],
    size: tuple[int, int] | None = None,
    *,
    packed: bool = False,
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each of the sorted, unique `frames` as its number and upright uint8 RGB [3, H, W].

    `chunks` hold the bytes of `table.ranges(frames)`, or the whole file where that is None.
    `size` is the height and width to scale to. With `packed`, the channels are interleaved in memory
    where that is cheap.
    """
    runs = table.runs(frames)
    spans = table.spans(runs) if table.direct else [(0, 0, runs)]
    size = size or table.size
    for (origin, _, inside), chunk in zip(spans, chunks, strict=True):
        for run in inside:
            try:
                for number, frame in _decode_run(table, run, memoryview(chunk), origin):
                    yield number, to_rgb(frame, size, table.orientation, packed=packed)
            except av.FFmpegError as error:
                first = min(run.wanted.values())
                raise BadDataError(
                    f"The video cannot be decoded at frame {first}: {error.strerror}."
                ) from None


def all_frames(
    data: memoryview, table: VideoTable, size: tuple[int, int] | None = None
) -> Iterator[np.ndarray]:
    """Every frame of a whole file, as `decode` gives it."""
    numbers = np.arange(table.num_frames)
    chunks = [data[start:stop] for start, stop in table.ranges(numbers) or [(0, len(data))]]
    return (pixels for _, pixels in decode(table, numbers, chunks, size))


def _decode_run(
    table: VideoTable, run: Run, chunk: memoryview, origin: int
) -> Iterator[tuple[int, av.VideoFrame]]:
    decoder = _idle.decoders.pop(table.codec, None) if table.closed else None
    decoder = decoder or new_decoder(table.codec)
    due = list(reversed(run.wanted))
    for frame in decode_all(decoder, read_packets(table, run.start, run.stop, run.wanted, chunk, origin)):
        # Other streams were decoded when indexed, and may begin a run with incomplete, unwanted frames.
        if table.closed and frame.is_corrupt:
            break
        if frame.pts == due[-1]:
            number = run.wanted[due.pop()]
            if not due and table.closed:
                _keep(table.codec, decoder)  # now, as the caller need not resume this generator
            yield number, frame
            if not due:
                return
    raise BadDataError(
        f"Frame {run.wanted[due[-1]]} of the video is missing or damaged; re-encode the video."
    )


def _keep(codec: Codec, decoder: av.VideoCodecContext) -> None:
    decoder.flush_buffers()
    decoders = _idle.decoders
    decoders[codec] = decoder
    if len(decoders) > _IDLE_DECODERS:
        del decoders[next(iter(decoders))]


def new_decoder(codec: Codec) -> av.VideoCodecContext:
    decoder = av.CodecContext.create(codec.name, "r")
    assert isinstance(decoder, av.VideoCodecContext)
    # Left to itself, the decoder withholds frames by a guess that depends on which packets it was fed.
    decoder.options = DECODER_OPTIONS | {"flags": "+output_corrupt"}
    decoder.codec_tag = codec.tag
    decoder.extradata = codec.extradata or None
    decoder.width, decoder.height = codec.width, codec.height
    if codec.pix_fmt:
        decoder.pix_fmt = codec.pix_fmt
    decoder.bits_per_coded_sample = codec.bits_per_sample
    decoder.colorspace, decoder.color_range = codec.colorspace, codec.color_range
    decoder.reorder_depth = codec.reorder_depth
    return decoder


def decode_all(decoder: av.VideoCodecContext, packets: Iterable[av.Packet]) -> Iterator[av.VideoFrame]:
    """The frames of `packets`, ending with those that the decoder held back."""
    return chain.from_iterable(map(decoder.decode, chain(packets, [None])))


def read_packets(
    table: VideoTable, start: int, stop: int, wanted: Container[int], chunk: memoryview, origin: int = 0
) -> Iterator[av.Packet]:
    """Those of packets [start, stop) that the `wanted` ones need, from the file's bytes at `origin`.

    Each is checked, and has its number as its timestamp, which the decoder passes on to its frame.
    """
    demuxed = None if table.direct else _demux_from(table, start, chunk)
    for number, (offset, size, expected, droppable) in enumerate(table.packets[start:stop].tolist(), start):
        packet = next(demuxed, None) if demuxed else None
        if droppable and number not in wanted:
            continue
        payload = chunk[offset - origin : offset - origin + size] if table.direct else packet or b""
        if checksum(payload) != expected:
            raise BadDataError(f"Video packet {number} does not match its checksum; restore the file.")
        if packet is None:
            packet = padded_packet(payload)
        packet.pts = number
        yield packet


def padded_packet(payload: "memoryview | av.Packet | bytes") -> av.Packet:
    """A copy with the zeroed padding that decoders read into, which `av.Packet(payload)` lacks."""
    packet = av.Packet(memoryview(payload).nbytes)
    packet.update(payload)
    return packet


def _demux_from(table: VideoTable, start: int, data: memoryview) -> Iterator[av.Packet]:
    with open_container(data) as container:
        stream = container.streams[table.stream]
        assert isinstance(stream, av.VideoStream)
        offset = table.packets.item(start)[0]
        if start and offset >= 0:
            container.seek(offset, unsupported_byte_offset=True)
            start = 0
        yield from islice(demux(stream), start, None)
