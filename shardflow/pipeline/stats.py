"""Counters of the work done, and of where the time went."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass
class Stats:
    items: int = 0
    batches: int = 0
    requests: int = 0
    bytes: int = 0
    waited: float = 0.0  # seconds that the trainer spent waiting for a batch
    # Summed over threads: "plan", "read" (waiting for bytes), "decode" (with every stage fused into it),
    # each stage from the first Map on, and "collate".
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, other: "Stats") -> None:
        self.items += other.items
        self.batches += other.batches
        self.requests += other.requests
        self.bytes += other.bytes
        self.add_seconds(other.seconds)

    def add_seconds(self, seconds: Mapping[str, float]) -> None:
        for part, spent in seconds.items():
            self.seconds[part] += spent
