"""Cards as one picture."""

import io
from collections.abc import Iterable, Sequence

from PIL import Image, ImageDraw

from shardflow.inspecting.cards import Card
from shardflow.inspecting.lettering import Lettering
from shardflow.inspecting.strips import Strip
from shardflow.inspecting.theme import CARD, FAINT_INK, INK, KEY_INK, PAPER

_WIDTH = 1400  # within which rows wrap, unless a single tile is wider
_MARGIN, _GAP, _TILE_GAP = 14, 10, 3
_LARGE, _SMALL = 15, 12
_CAPTION_LINES = 4
_MIN_CARD_WIDTH, _MIN_TITLE_WIDTH = 240, 160


def contact_sheet(title: str, cards: Sequence[Card], lettering: Lettering) -> bytes:
    drawn = [_card(card, lettering) for card in cards]
    body = _flow(drawn, _WIDTH + 2 * _MARGIN, _GAP, PAPER)
    heading = _text(title, _SMALL, FAINT_INK, max(body.width, _MIN_CARD_WIDTH), 3, lettering, PAPER)
    file = io.BytesIO()
    _framed(_flow([heading, body], 0, _GAP, PAPER), PAPER).save(file, "PNG")
    return file.getvalue()


def _card(card: Card, lettering: Lettering) -> Image.Image:
    pictures = _flow([_strip(strip, lettering) for strip in card.strips], _WIDTH, _GAP, CARD)
    width = max(pictures.width, _MIN_CARD_WIDTH) if card.strips else 2 * _MIN_CARD_WIDTH
    parts = [
        _text(card.key, _LARGE, KEY_INK, width, 2, lettering),
        *(
            _text(f"{name}: {text}", _LARGE, INK, width, _CAPTION_LINES, lettering)
            for name, text in card.captions
        ),
        pictures,
        _text(card.details, _SMALL, FAINT_INK, width, _CAPTION_LINES, lettering),
    ]
    return _framed(_flow(parts, 0, _TILE_GAP, CARD), CARD)


def _strip(strip: Strip, lettering: Lettering) -> Image.Image:
    tiles = [_labelled(*pair, lettering) for pair in zip(strip.tiles, strip.labels, strict=True)]
    row = _flow(tiles, _WIDTH, _TILE_GAP, CARD)
    return _flow(
        [_text(strip.title, _SMALL, FAINT_INK, max(row.width, _MIN_TITLE_WIDTH), 3, lettering), row],
        0,
        _TILE_GAP,
        CARD,
    )


def _labelled(tile: Image.Image, label: str, lettering: Lettering) -> Image.Image:
    """The label goes underneath, where it hides nothing."""
    return (
        _flow([tile, _text(label, _SMALL, FAINT_INK, tile.width, 1, lettering)], 0, 0, CARD)
        if label
        else tile
    )


def _text(
    text: str, size: int, ink: str, width: int, most: int, lettering: Lettering, paper: str = CARD
) -> Image.Image:
    lines, pitch = lettering.wrap(text, size, width, most) if text else [], round(size * 1.4)
    image = Image.new("RGB", (width, pitch * len(lines)), paper)
    for number, line in enumerate(lines):
        lettering.write(ImageDraw.Draw(image), 0, number * pitch + size + 1, line, size, ink)
    return image


def _flow(parts: Iterable[Image.Image], width: int, gap: int, paper: str) -> Image.Image:
    """Left to right, in rows no wider than `width`. With a width of 0, each part has a row of its own."""
    placed, x, y, right, bottom = [], 0, 0, 0, 0
    for part in parts:
        if x and x + part.width > width:
            x, y = 0, bottom + gap
        placed.append((part, (x, y)))
        right, bottom, x = max(right, x + part.width), max(bottom, y + part.height), x + part.width + gap
    image = Image.new("RGB", (right, bottom), paper)
    for part, place in placed:
        image.paste(part, place)
    return image


def _framed(content: Image.Image, paper: str) -> Image.Image:
    image = Image.new("RGB", (content.width + 2 * _MARGIN, content.height + 2 * _MARGIN), PAPER)
    ImageDraw.Draw(image).rounded_rectangle((0, 0, image.width - 1, image.height - 1), 8, paper)
    image.paste(content, (_MARGIN, _MARGIN))
    return image
