from dataclasses import dataclass


@dataclass(slots=True)
class Counters:
    """Local reads, and remote reads actually sent: a retry counts and a cache hit does not."""

    requests: int = 0
    bytes: int = 0
