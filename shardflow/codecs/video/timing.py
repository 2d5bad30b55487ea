"""Turn a container's timestamps into frame times and a frame rate."""

from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from shardflow.codecs.video.table import SECONDS

_NTSC = Fraction(1000, 1001)
_MILLISECOND = Fraction(1, 1000)
_DEFAULT_RATE = Fraction(25)  # FFmpeg's own assumption


def frame_timing(
    ticks: np.ndarray | None, count: int, time_base: Fraction, declared: Fraction | None, last_ticks: int
) -> tuple[float, float, np.ndarray]:
    """The frame rate, the duration, and the times if they are uneven.

    `ticks` are the frames' timestamps in order, if there are any; `last_ticks` is the last one's length.
    """
    if ticks is None or ticks[-1] == ticks[0]:
        return _constant(declared or _DEFAULT_RATE, count)
    times = (ticks - ticks[0]).astype(SECONDS) * time_base.numerator / time_base.denominator
    steps = np.diff(ticks)
    measured = (count - 1) / (int(ticks[-1] - ticks[0]) * time_base)
    # Timestamps are rounded to a tick, and often were to a millisecond in an earlier container.
    rounding = time_base if time_base >= _MILLISECOND else time_base + _MILLISECOND
    slack = float(min(rounding, 1 / measured / 4)) + 1e-9
    for rate in _likely_rates(declared, measured, even=steps.min() == steps.max()):
        if rate > 0 and np.ptp(times - np.arange(count) / float(rate)) <= slack:
            return _constant(rate, count)
    duration = float(times[-1] + (last_ticks if last_ticks > 0 else np.median(steps)) * float(time_base))
    return count / duration, duration, times


def _constant(rate: Fraction, count: int) -> tuple[float, float, np.ndarray]:
    return float(rate), float(count / rate), np.empty(0, SECONDS)


def _likely_rates(declared: Fraction | None, measured: Fraction, *, even: bool) -> Iterator[Fraction]:
    if declared and abs((usual := _usual_rate(declared)) - declared) < declared / 10_000:
        yield usual
    if even:
        yield measured
    yield _usual_rate(measured)
    if declared:
        yield declared


def _usual_rate(rate: Fraction) -> Fraction:
    """The nearest whole or NTSC rate."""
    return min(Fraction(round(rate)), round(rate / _NTSC) * _NTSC, key=lambda usual: abs(usual - rate))
