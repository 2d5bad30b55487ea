"""Watches the Loaders of an example script, and interrupts it."""

import runpy
from contextlib import suppress
from unittest.mock import patch

import shardflow as sf
from tests.launch import digests


class Interrupted(Exception):
    pass


def run_in_pieces(script, *arguments, pieces, **options):
    """Call the script's `main` once for each piece, cutting it off after that many batches. Returns them."""
    main, seen, start = runpy.run_path(f"scripts/{script}")["main"], [], sf.Loader.__iter__

    def watched(batches):
        for batch in batches:
            if len(seen[-1]) == pieces[len(seen) - 1]:
                raise Interrupted
            seen[-1].append(digests(batch))
            yield batch

    with patch.object(sf.Loader, "__iter__", lambda loader: watched(start(loader))):
        for _ in pieces:
            seen.append([])
            with suppress(Interrupted):
                main(*arguments, **options)
    return seen
