"""What the peers' loaders have in common."""

from typing import Any

from torch.utils.data import DataLoader


def workers_for(cores: int) -> int:
    """On one core a worker process only adds copies."""
    return cores if cores > 1 else 0


def data_loader(dataset: Any, cores: int, **options: Any) -> DataLoader:
    workers = workers_for(cores)
    return DataLoader(dataset, num_workers=workers, persistent_workers=bool(workers), **options)
