"""shardflow preview"""

from functools import partial
from typing import Annotated

from typer import Option

from shardflow.cli.options import StorageOptions, parse_storage_options
from shardflow.cli.targets import Arguments, Index, Target
from shardflow.errors import UsageError


def preview(
    target: Target,
    arguments: Arguments = None,
    out: Annotated[str, Option("--out", "-o", metavar="FILE", help="A .png or .html.")] = "preview.png",
    items: Annotated[int, Option(min=1, max=500, metavar="N", help="Items to show.")] = 8,
    frames: Annotated[int, Option(min=1, max=200, metavar="N", help="The most frames or views of each.")] = 6,
    size: Annotated[int, Option(min=32, max=2048, metavar="PIXELS", help="Each one's longer side.")] = 224,
    epoch: Annotated[int, Option(min=0, metavar="N", help="Another epoch has other items and draws.")] = 0,
    index: Index = None,
    storage_option: StorageOptions = None,
) -> None:
    """Draw the first items of a dataset or a pipeline, as the model gets them."""
    if not out.lower().endswith((".png", ".html")):
        raise UsageError(f"cannot tell the format of {out!r}; end --out with .png or .html.")
    options = parse_storage_options(storage_option)
    from shardflow.cli.terminal import complain, count, harmless, progress_bar, say
    from shardflow.inspecting.cards import make_cards
    from shardflow.inspecting.lettering import Lettering
    from shardflow.inspecting.page import html_page
    from shardflow.inspecting.sheet import contact_sheet
    from shardflow.inspecting.target import open_target, whole_samples
    from shardflow.storage import Storage, redact

    default = partial(whole_samples, frames=frames)
    pipeline = open_target(target, arguments or [], default, index=index, storage_options=options).pipeline
    cards = []
    with progress_bar() as progress:
        for card in make_cards(pipeline, items=items, frames=frames, size=size, epoch=epoch):
            cards.append(card)
            progress("Loading", len(cards), items)
    title, lettering = harmless(" ".join(map(redact, [target, *(arguments or [])]))), Lettering()
    if out.lower().endswith(".png"):
        Storage(options).write(out, contact_sheet(title, cards, lettering))
    else:
        Storage(options).write(out, html_page(title, harmless(repr(pipeline)), cards))
    if lettering.unwritten:
        lacking = count(len(lettering.unwritten), "character")
        complain(f"Warning: no font here has {lacking}, which are spelled out; use --out preview.html.")
    say(f"Drew {count(len(cards), 'item')} in {redact(out)}.")
