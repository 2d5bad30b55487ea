"""The colours that the sheet and the page share."""

PAPER = "#14161b"
CARD = "#1f222a"
KEY_INK = "#8fd3ff"
INK = "#eceef2"
FAINT_INK = "#98a0b0"
