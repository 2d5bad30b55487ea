"""Cards as one HTML page, which has no script and loads nothing."""

import base64
import io
from collections.abc import Sequence
from html import escape

from PIL import Image

from shardflow.inspecting.cards import Card
from shardflow.inspecting.strips import Strip
from shardflow.inspecting.theme import CARD, FAINT_INK, INK, KEY_INK, PAPER

_HEAD = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
:root {{ color-scheme: dark; }}
body {{ margin: 14px; background: {PAPER}; color: {INK}; font: 15px/1.4 system-ui, sans-serif; }}
main, pre {{ white-space: pre-wrap; overflow-wrap: anywhere; }}
main, .strips, .tiles {{ display: flex; flex-wrap: wrap; gap: 10px; }}
.tiles {{ gap: 3px; }}
article {{ background: {CARD}; border-radius: 8px; padding: 14px; min-width: 240px; }}
/* Text wraps to the width of the pictures, and does not widen the card. */
h2, h3, p, figcaption {{ width: 0; min-width: 100%; margin: 0 0 3px; font: inherit; }}
h2 {{ color: {KEY_INK}; }}
pre, h3, figcaption, .details {{ color: {FAINT_INK}; font-size: 12px; }}
b {{ color: {FAINT_INK}; font-weight: inherit; }}
.details {{ max-height: 7em; overflow-y: auto; }}
figure {{ margin: 0; }}
img {{ display: block; max-width: 100%; }}
</style>
"""


def html_page(title: str, plan: str, cards: Sequence[Card]) -> bytes:
    body = f"<pre>{escape(plan)}</pre>\n<main>{''.join(map(_card, cards))}</main>"
    return f"{_HEAD}<title>{escape(title)}</title>\n{body}\n".encode()


def _card(card: Card) -> str:
    captions = (f"<p><b>{escape(name)}:</b> <bdi>{escape(text)}</bdi></p>" for name, text in card.captions)
    return (
        f"<article><h2>{escape(card.key)}</h2>{''.join(captions)}"
        f'<div class="strips">{"".join(map(_strip, card.strips))}</div>'
        f'<p class="details">{escape(card.details)}</p></article>'
    )


def _strip(strip: Strip) -> str:
    tiles = (
        f'<figure><img alt="" src="{_data_url(tile)}"><figcaption>{escape(label)}</figcaption></figure>'
        for tile, label in zip(strip.tiles, strip.labels, strict=True)
    )
    return f'<section><h3>{escape(strip.title)}</h3><div class="tiles">{"".join(tiles)}</div></section>'


def _data_url(tile: Image.Image) -> str:
    file = io.BytesIO()
    tile.save(file, "PNG")  # lossless, so that every flaw on the page is the data's own
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
