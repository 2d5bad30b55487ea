"""What the NAL unit headers of H.264 and HEVC say about a stream, without decoding it."""

import re
from collections.abc import Iterator

import numpy as np

_START_CODE = re.compile(b"\0\0\1(?=...)", re.DOTALL)


class NalScanner:
    """Takes a stream's packets in decoding order, and notes what each one is."""

    def __init__(self, codec: str, extradata: bytes) -> None:
        self.hevc = codec == "hevc"
        self.extradata = extradata
        # An avcC or hvcC record gives the width of each unit's length. Without one, start codes part them.
        at = 21 if self.hevc else 4
        self.length_size = (extradata[at] & 3) + 1 if len(extradata) > at and extradata[0] == 1 else 0
        self.plain = bool(self.length_size)  # one picture a packet, and all parameter sets in the header
        self.has_b_slices = False
        self.idr: list[bool] = []
        self._top_layer = 0
        self._unreferenced_in: list[int] = []  # the temporal layer that does not refer to a packet, or -1

    def add(self, packet: memoryview) -> None:
        pictures, idr, needed, layer = 0, False, False, 0
        for unit in self._units(packet):
            if self.hevc:
                kind = unit[0] >> 1 & 63
                if kind < 32:
                    pictures += unit[2] >> 7
                    idr = kind in (19, 20)
                    layer = (unit[1] & 7) - 1
                    needed |= kind > 14 or kind % 2 == 1
                    self.plain &= kind not in (8, 9)  # RASL pictures may be left out of the output
                    continue
                is_parameter_set, is_aside = kind <= 34, kind in (35, 38, 39, 40, 62)
            else:
                kind = unit[0] & 31
                if kind in (1, 5):
                    pictures += unit[1] >> 7
                    idr = kind == 5
                    needed |= unit[0] > 31
                    self.has_b_slices |= unit[1] >> 4 == 0b1010 or unit[1] >> 2 == 0b100111
                    continue
                is_parameter_set, is_aside = kind in (7, 8), kind in (6, 9, 12)
            needed |= not is_aside
            if is_parameter_set and self.plain:
                self.plain = bytes(unit) in self.extradata
        self.plain &= pictures == 1
        self.idr.append(idr)
        self._top_layer = max(self._top_layer, layer)
        self._unreferenced_in.append(-1 if needed or not pictures else layer)

    def droppable(self) -> np.ndarray:
        """Packets that nothing refers to. Higher HEVC layers may refer to a "non-reference" picture."""
        return np.array(self._unreferenced_in) == self._top_layer

    def _units(self, packet: memoryview) -> Iterator[memoryview]:
        if not self.length_size:
            yield from (packet[match.end() :] for match in _START_CODE.finditer(packet))
            return
        stop = 0
        while stop < len(packet):
            start = stop + self.length_size
            stop = start + int.from_bytes(packet[stop:start])
            if stop > len(packet):
                self.plain = False
            elif stop - start > 1 + self.hevc:
                yield packet[start:stop]
