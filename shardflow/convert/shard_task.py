"""The work for one shard, which gives the same bytes wherever and however often it runs."""

import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardflow.convert.optimize import Recoder
from shardflow.convert.plan import contents_of
from shardflow.convert.reader import Deferred, Skipped, bad_source
from shardflow.errors import BadDataError, StorageError, UsageError
from shardflow.sample import parse_kinds
from shardflow.shards.manifest import UNFINISHED, index_path
from shardflow.shards.writer import Encoded, Sample, TarWriter
from shardflow.storage import Storage, join, redact


@dataclass(frozen=True)
class ShardJob:
    """What all shards of a conversion have in common."""

    storage: Storage
    folder: str
    kinds: Mapping[str, str]
    info: Mapping[str, Any]
    optimize: bool
    short_side: int | None
    skip_bad: bool

    def write(self, task: tuple[str, list[bytes]]) -> int:
        """Write a tar of pickled samples, then its index file, which shows that the shard is finished."""
        path, samples = task
        if not self.storage.exists(join(self.folder, UNFINISHED)):
            raise StorageError(
                f"a worker cannot see the conversion in {redact(self.folder)}; "
                "write to storage that all machines share, with one command at a time."
            )
        skipped, recode = [], Recoder(self.kinds, optimize=self.optimize, short_side=self.short_side)
        with self.storage.create(join(self.folder, path)) as file:
            writer = TarWriter(file, self.kinds, self.info)
            for listed in map(_unpickle, samples):
                try:
                    sample = self._built(listed)
                    writer.add(recode(sample) if self.optimize or self.short_side else sample)
                except BadDataError as error:
                    _check_reachable(listed)
                    if not self.skip_bad:
                        raise bad_source(listed.key, str(error)) from None
                    skipped.append(Skipped(listed.key, str(error), bad=True))
            notes = {"skipped": skipped, "misfits": recode.misfits}
            _, index_file = writer.finish(path, {name: note for name, note in notes.items() if note})
        self.storage.write(join(self.folder, index_path(path)), index_file)
        return len(samples)

    def _built(self, listed: Sample | Deferred) -> Sample:
        if isinstance(listed, Sample):
            return listed
        try:
            built = listed.build()
        except OSError as error:
            raise BadDataError(str(error)) from None
        for name, field in parse_kinds(built.kinds).items():
            if self.kinds.get(name, "opaque") != str(field):
                raise UsageError(f"{listed.key!r} was built with {name!r} as {field}; add that to its kinds.")
        return Sample(listed.key, built.fields, built.metadata | listed.metadata, listed.kinds)


def _unpickle(pickled: bytes) -> Sample | Deferred:
    """Of the listing that this conversion made; nothing from a dataset is ever unpickled."""
    try:
        return pickle.loads(pickled)
    except ModuleNotFoundError as error:
        raise UsageError(f"a worker cannot import {error.name}; install it on every machine.") from None


def _check_reachable(listed: Sample | Deferred) -> None:
    """A file that was there when listed is not bad data: skipping it would hide a lost mount."""
    for content in contents_of(listed):
        if not isinstance(content, Encoded) and not os.path.exists(content):
            raise StorageError(
                f"{content} is gone, or this machine cannot see it; every worker needs it at that path."
            )
