"""List a stream's packets: where each lies in the file, its checksum and its timestamps."""

from collections.abc import Iterator

import av
import numpy as np
from av.container import InputContainer

from shardflow.codecs.video.container import best_stream, demux, demuxer_name
from shardflow.codecs.video.nal import NalScanner
from shardflow.codecs.video.table import PACKET, checksum
from shardflow.codecs.video.truncation import check_whole, cut_short
from shardflow.errors import BadDataError

# Matroska and FLV report where a packet's own header starts. Its payload follows within this many bytes.
_MAX_HEADER = 64
# What a demuxer may attach to a packet that changes how it is decoded.
_DECODER_SIDE_DATA = ("palette", "new_extradata", "param_change")


class PacketList:
    """The packets of a file's best video stream, noted as `scan` yields them."""

    def __init__(self, container: InputContainer, data: memoryview) -> None:
        self.data = data
        self.demuxer = demuxer_name(container)
        check_whole(data, self.demuxer)
        self.stream = best_stream(container)
        decoder = self.stream.codec_context
        has_nal_units = decoder.name in ("h264", "hevc")
        self.nal = NalScanner(decoder.name, decoder.extradata or b"") if has_nal_units else None
        self.direct = self.demuxer != "mpegts"
        self.keyframes: list[int] = []
        self.hidden: list[int] = []  # decoded, but cut out by an edit list
        self.pts: list[int | None] = []
        self.dts: list[int | None] = []
        self.durations: list[int] = []
        self._rows: list[tuple[int, int, int, bool]] = []
        self._end = 0

    def __len__(self) -> int:
        return len(self._rows)

    def scan(self) -> Iterator[av.Packet]:
        """Yield each packet, with its number as its timestamp."""
        index = self.stream.index_entries
        if self.demuxer == "mov" and len(index) and index[-1].pos + index[-1].size > len(self.data):
            raise cut_short(self.data)
        for number, packet in enumerate(demux(self.stream)):
            if packet.is_corrupt:
                raise BadDataError(f"Video packet {number} is incomplete; fetch the file again or remux it.")
            digest = checksum(packet)
            self._rows.append((self._locate(packet, digest), packet.size, digest, False))
            if self.nal:
                self.nal.add(memoryview(packet))
            if packet.is_keyframe:
                self.keyframes.append(number)
            if packet.is_discard:
                self.hidden.append(number)
            self.pts.append(packet.pts)
            self.dts.append(packet.dts)
            self.durations.append(packet.duration or 0)
            packet.pts = number
            yield packet

    def rows(self, *, may_drop: bool) -> np.ndarray:
        rows = np.array(self._rows, PACKET)
        if not self.direct and self.demuxer != "mpegts":  # the only demuxer that can resume at any packet
            rows["offset"] = -1
        if self.nal and may_drop:
            rows["droppable"] = self.nal.droppable()
        return rows

    def _locate(self, packet: av.Packet, digest: int) -> int:
        """Where the payload starts; once any cannot be read directly, what the demuxer says."""
        position, size = packet.pos, packet.size
        if position is None:
            self.direct = False
            return -1
        for side_data in packet.iter_sidedata():
            self.direct &= side_data.data_type not in _DECODER_SIDE_DATA
        if self.direct:
            head = memoryview(packet)[:8]
            for start in range(max(position, self._end), position + _MAX_HEADER):
                matches = self.data[start : start + len(head)] == head
                if matches and checksum(self.data[start : start + size]) == digest:
                    self._end = start + size
                    return start
        self.direct = False
        return position
