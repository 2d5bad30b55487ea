"""A measurement, laid out for a terminal."""

import math
from collections.abc import Iterator, Sequence

from shardflow.inspecting.demand import Demand
from shardflow.inspecting.measuring import Measurement
from shardflow.wording import aligned, count, format_size, number, one_line

_BAR_CELLS = 30
_PARTS = {"read": "read (waiting for bytes)", "decode": "decode (with the stages before the read)"}


def profile_text(measured: Measurement, demand: Demand, advice: Sequence[str], rate: int | None) -> str:
    sections = [_totals(measured), _parts(measured), _verdict(measured, demand, rate)]
    if advice:
        sections.append(iter(["Advice", *(f"  - {each}" for each in advice)]))
    return "\n\n".join(map("\n".join, sections))


def _totals(measured: Measurement) -> Iterator[str]:
    stats, elapsed = measured.stats, measured.elapsed
    where = f" in each of {count(measured.workers, 'worker')}" if measured.workers else ""
    yield f"{number(measured.items_per_second)} items/s on {count(measured.threads, 'thread')}{where}"
    epochs = f", {count(measured.whole_epochs, 'whole epoch')}" if measured.whole_epochs else ""
    speeds = f"{format_size(int(stats.bytes / elapsed))}/s, {number(stats.requests / elapsed)} requests/s"
    read = f"{format_size(stats.bytes)} in {count(stats.requests, 'request')} ({speeds})"
    cost = f"{number(1000 * measured.cpu_seconds / stats.items)} ms an item"
    yield from aligned(
        [
            ("loaded", f"{count(stats.items, 'item')} in {elapsed:.1f} s{epochs}"),
            ("first batch", f"after {measured.first_batch_seconds:.2f} s"),
            ("read", read),
            ("processor", f"{cost}, {measured.busy_cores:.1f} cores busy"),
        ]
    )


def _parts(measured: Measurement) -> Iterator[str]:
    seconds, rows = measured.stats.seconds, []
    for part in sorted(seconds, key=lambda part: (part != "plan", part == "collate")):
        share, each = seconds[part] / sum(seconds.values()), 1000 * seconds[part] / measured.stats.items
        bar = "#" * round(_BAR_CELLS * share)
        rows.append((one_line(_PARTS.get(part, part), 50), f"{each:8.2f} ms", f"{share:4.0%}", bar))
    yield "Time for an item, summed over threads"
    yield from aligned(rows)


def _verdict(measured: Measurement, demand: Demand, rate: int | None) -> Iterator[str]:
    yield f"The limit is {measured.limit}."
    if rate:
        cores = count(math.ceil(measured.cores_for(rate)), "core")
        read = demand if demand.indexed else measured.stats
        traffic = format_size(rate * read.bytes // read.items)
        yield f"{number(rate)} items/s need {cores} like these, and {traffic}/s from storage."
