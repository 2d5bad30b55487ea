"""How long to keep trying, and which failures deserve it."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Retry:
    stall_seconds: float = 10.0
    patience_seconds: float = 120.0
