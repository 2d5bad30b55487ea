"""The classifier and its loss."""

import torch
import torch.distributed as distributed
from torch import nn
from torch.nn.functional import cross_entropy

NORMALIZE = (0.45, 0.25)  # the mean and deviation that the model expects a Loader to take out


class ClipClassifier(nn.Module):
    """Takes clips [B, T, C, H, W] or stills [B, C, H, W], as floats."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *_block(3, 16, (1, 2, 2)),
            *_block(16, 32, (2, 2, 2)),
            *_block(32, 64, (2, 2, 2)),
            nn.AdaptiveAvgPool3d(1),
            nn.Flatten(),
            nn.Linear(64, classes),
        )

    def forward(self, pictures: torch.Tensor) -> torch.Tensor:
        return self.layers(pictures.transpose(1, 2) if pictures.ndim == 5 else pictures.unsqueeze(2))


def _block(inputs: int, outputs: int, stride: tuple[int, int, int]) -> list[nn.Module]:
    # Batch statistics would make the result depend on the number of ranks, and would count padding.
    return [nn.Conv3d(inputs, outputs, 3, stride, padding=1), nn.GroupNorm(4, outputs), nn.ReLU()]


def masked_loss(logits: torch.Tensor, labels: torch.Tensor, padding: torch.Tensor) -> torch.Tensor:
    """This rank's share of the global batch's loss. Its mean over the ranks is the mean over real items.

    In an epoch's last step the ranks may hold different numbers of items, and some only padding.
    """
    real = ~padding
    items, ranks = real.sum(), 1
    if distributed.is_initialized():
        distributed.all_reduce(items)
        ranks = distributed.get_world_size()
    return (cross_entropy(logits, labels, reduction="none") * real).sum() * ranks / items.clamp(min=1)
