"""The report of replaced samples, and its budget."""

import logging
from collections.abc import Iterable

from shardflow.errors import BadDataError
from shardflow.pipeline.job import BadSample

_log = logging.getLogger("shardflow")


class BadSamples:
    """The distinct bad samples that this process has met in the latest epoch."""

    def __init__(self, budget: int) -> None:
        self._budget, self._epoch = budget, -1
        self._found: dict[tuple[str, str], BadSample] = {}

    def record(self, epoch: int, samples: Iterable[BadSample]) -> None:
        if epoch != self._epoch:
            self._epoch, self._found = epoch, {}
        for sample in samples:
            if self._found.setdefault(sample[:2], sample) is sample:
                _log.warning("replaced bad %s", sample)
            if len(self._found) > self._budget:
                raise BadDataError(
                    f"more than max_errors={self._budget} samples are bad in this epoch, the last being "
                    f"{sample}; find them all with `shardflow verify --decode`, or raise max_errors."
                )

    def as_list(self) -> list[BadSample]:
        return list(self._found.values())
