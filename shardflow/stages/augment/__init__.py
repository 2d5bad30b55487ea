"""Random changes, each drawn once for a whole clip."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from shardflow.stages.augment.foreign import Foreign
from shardflow.stages.augment.op import Op
from shardflow.stages.fields import edits
from shardflow.stages.stage import Edit, Stage, require


class Augment(Edit):
    """Apply the operations in turn: ours, or torchvision's `transforms.v2`. `fields` limits them to those."""

    def __init__(self, *ops: Op | Callable[..., Any], fields: edits.Only = None) -> None:
        self.ops, self.fields = ops, [fields] if isinstance(fields, str) else fields
        for op in ops:
            usable = isinstance(op, Op) or (callable(op) and not isinstance(op, Stage | type))
            require(usable, f"Augment got {op!r}; give it operations such as HorizontalFlip().")

    def parts(self) -> Sequence[Stage]:
        parts = [copy.copy(op) if isinstance(op, Op) else Foreign(op) for op in self.ops]
        for part in parts:
            part.fields = self.fields
        return parts

    def __repr__(self) -> str:
        fields = [] if self.fields is None else [f"fields={self.fields}"]
        return f"Augment({', '.join([*map(repr, self.ops), *fields])})"
