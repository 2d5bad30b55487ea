"""Writes text of any script on a picture, with the system's fonts for what Pillow's own lacks."""

import re
import shutil
import subprocess
from bisect import bisect_right
from collections.abc import Iterator
from functools import cache
from itertools import groupby
from typing import NamedTuple

from PIL import ImageDraw, ImageFont

_WORD = re.compile(r"\S+\s*|\s+")
_BUILT_IN = re.compile(r"[ -~·]")


class _Face(NamedTuple):
    path: str
    number: int
    edges: tuple[int, ...]  # where each range of its characters starts, and stops

    def has(self, char: str) -> bool:
        return bisect_right(self.edges, ord(char)) % 2 == 1


class Lettering:
    def __init__(self) -> None:
        self.unwritten: set[str] = set()  # characters that no font has, which are spelled out as \u732b

    def write(
        self, draw: ImageDraw.ImageDraw, x: float, baseline: int, text: str, size: int, ink: str
    ) -> None:
        for run, font in self._runs(text, size):
            draw.text((x, baseline), run, ink, font, anchor="ls")
            x += font.getlength(run)

    def width(self, text: str, size: int) -> float:
        return sum(font.getlength(run) for run, font in self._runs(text, size))

    def wrap(self, text: str, size: int, width: int, most: int) -> list[str]:
        """At most so many lines. They break between words, or inside one that is too long by itself."""
        lines = [""]
        for word in _WORD.findall(text):
            for piece in [word] if self.width(word.rstrip(), size) <= width else word:
                if lines[-1] and self.width((lines[-1] + piece).rstrip(), size) > width:
                    if len(lines) == most:
                        return [*lines[:-1], f"{lines[-1].rstrip()[:-2]}..."]
                    lines.append("")
                lines[-1] += piece
        return lines

    def _runs(self, text: str, size: int) -> Iterator[tuple[str, ImageFont.FreeTypeFont]]:
        faces: list[_Face | None] = []
        for char in text:
            # Stay with a font while it serves, so that words are shaped, and ordered, together.
            stays = faces and faces[-1] and faces[-1].has(char)
            faces.append(faces[-1] if stays else self._face(char))
        for face, pairs in groupby(zip(faces, text, strict=True), key=lambda pair: pair[0]):
            chars = (c if face or _BUILT_IN.match(c) else ascii(c)[1:-1] for _, c in pairs)
            yield "".join(chars), _font(face and face[:2], size)

    def _face(self, char: str) -> _Face | None:
        if _BUILT_IN.match(char):
            return None
        if (face := next((face for face in _installed_faces() if face.has(char)), None)) is None:
            self.unwritten.add(char)
        return face


@cache
def _font(place: tuple[str, int] | None, size: int) -> ImageFont.FreeTypeFont:
    font = ImageFont.truetype(place[0], size, place[1]) if place else ImageFont.load_default(size)
    assert isinstance(font, ImageFont.FreeTypeFont)
    return font


@cache
def _installed_faces() -> list[_Face]:
    """In fontconfig's order of preference, without those that add no character."""
    if not shutil.which("fc-match"):
        return []
    command = ["fc-match", "--sort", "--format", "%{outline}\t%{index}\t%{charset}\t%{file}\n", "sans-serif"]
    listing = subprocess.run(command, capture_output=True, text=True, errors="surrogateescape").stdout
    faces = []
    for outline, number, charset, path in (line.split("\t", 3) for line in listing.splitlines()):
        if outline == "True":  # a bitmap font cannot be scaled
            spans = (span.split("-") for span in charset.split())
            edges = (edge for span in spans for edge in (int(span[0], 16), int(span[-1], 16) + 1))
            faces.append(_Face(path, int(number), tuple(edges)))
    return faces
