"""Options that several commands take."""

import json
from typing import Annotated, Any

import typer

from shardflow.errors import UsageError

StorageOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--storage-option",
        metavar="NAME=VALUE",
        help="An fsspec option, such as endpoint_url=http://host:9000 or anon=true. Repeatable.",
    ),
]
Workers = Annotated[int | None, typer.Option(min=1, metavar="N", help="Processes. [default: cores + 1]")]
RayAddress = Annotated[
    str | None, typer.Option("--ray", metavar="ADDRESS", help="Do the work on this running Ray cluster.")
]


def parse_pairs(pairs: list[str] | None, option: str) -> dict[str, str]:
    if not all("=" in pair for pair in pairs or []):
        raise UsageError(f"a {option} has no '='; write it as name=value.")  # unquoted: it may be a secret
    return dict(pair.split("=", 1) for pair in pairs or [])


def parse_storage_options(pairs: list[str] | None) -> dict[str, Any]:
    """A value that is JSON, such as true, 10 or {"region_name": "x"}, is read as that; others are text."""
    return {name: _json_or_text(value) for name, value in parse_pairs(pairs, "--storage-option").items()}


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
