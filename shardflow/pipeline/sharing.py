"""Windows of one video that fall in one step, and start from one entry point, share a decode."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from shardflow.errors import BadDataError
from shardflow.pipeline.job import Job
from shardflow.sample import Span
from shardflow.stages.fields.pending import Allocate, Derived, Pending, Read, by_member, each_leaf, spans_of
from shardflow.stages.fields.stored import Video


def share_decodes(jobs: list[Job]) -> list[Job]:
    """The pixels are the same as without sharing, so they do not depend on how ranks split a step."""
    groups = defaultdict(list)
    for job in jobs:
        for name, value in job.item.items():
            members = by_member([value]) if type(value) in (Pending, list) else ()
            if len(members) == 1 and isinstance(video := members[0][0].stored, Video):
                key = job.origin.source, job.origin.sample, name, video.decode_key(members[0])
                groups[key].append((job, members[0]))
    for (_, _, name, _), users in groups.items():
        if len(users) > 1:
            decode = _Decode([requests for _, requests in users])
            for number, (job, _) in enumerate(users):
                job.item[name] = _with_stored(job.item[name], _Share(decode, number))
                job.spans = spans_of(job.item)
    return jobs


def _with_stored(value: Any, stored: "_Share") -> Any:
    return each_leaf(value, lambda leaf: leaf._replace(stored=stored) if type(leaf) is Pending else leaf)


class _Decode:
    def __init__(self, users: list[list[Pending]]) -> None:
        self.video, self._users = users[0][0].stored, users
        self._requests = [request for requests in users for request in requests]
        self.spans = self.video.spans(self._requests)
        self._results: dict[int, list[Any]] | None = None
        self._lock = threading.Lock()

    def take(self, user: int, read: Read) -> list[Any] | None:
        """None if the video is damaged somewhere, which need not be in this user's frames."""
        with self._lock:
            if self._results is None:
                self._results = {}
                with suppress(BadDataError):
                    values = iter(self.video.load(self._requests, read, None))
                    self._results = {at: [next(values) for _ in own] for at, own in enumerate(self._users)}
            return self._results.pop(user, None)


class _Share(Derived):
    def __init__(self, decode: _Decode, user: int) -> None:
        self._decode, self._user, self._video = decode, user, decode.video

    def inputs(self, requests: Sequence[Pending]) -> list[Pending]:
        return [request._replace(stored=self._video) for request in requests]

    def spans(self, requests: Sequence[Pending]) -> list[Span]:
        return self._decode.spans

    def load(self, requests: Sequence[Pending], read: Read, allocate: Allocate | None) -> list[Any]:
        return self._decode.take(self._user, read) or self._video.load(requests, read, allocate)
