from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Settings:
    epochs: int = 5
    global_batch_size: int = 12  # divides among 1, 2, 3, 4 and 6 ranks
    frames: int = 8
    size: int = 64
    learning_rate: float = 3e-3
    seed: int = 0
    checkpoint: str | None = None  # a file or URL, resumed from if it exists
    checkpoint_every: int = 100  # steps
    log_every: int = 50  # steps
    cpu: bool = False  # even where there are GPUs
