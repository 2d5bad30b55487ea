"""Catches a name in a stage's `fields=` that no item can have, which would otherwise change nothing."""

from collections.abc import Iterable, Sequence

from shardflow.codecs import picture, video
from shardflow.codecs.registry import format_of
from shardflow.errors import UsageError
from shardflow.shards.layout import Layout
from shardflow.stages.assemble_scene import AssembleScene
from shardflow.stages.augment.op import Op
from shardflow.stages.chain import Chain
from shardflow.stages.composite import Composite
from shardflow.stages.grounding.frames import Tile
from shardflow.stages.map import Map
from shardflow.stages.stage import Stage, is_built_in
from shardflow.stages.views import unwrapped

_RASTER_EXTENSIONS = {*picture.EXTENSIONS, *video.EXTENSIONS, "npy"}


def check_field_names(layouts: Sequence[Layout], chains: Sequence[Chain]) -> None:
    """In a mix, it is enough that one source has the field."""
    stages = [unwrapped(stage) for chain in chains for stage in chain.stages]
    if not all(isinstance(stage, Op) or is_built_in(stage) for stage in stages):
        return  # a user's stage may add any field
    by_member = any(layout.names is None for layout in layouts)
    if by_member and any(isinstance(stage, AssembleScene) and not stage.views for stage in stages):
        return  # it names fields after parts of the members' names
    known = {name for layout in layouts for name in layout.names or ()}.union(*map(_added, stages))
    for stage in stages:
        named = getattr(stage, "fields", None) or ()
        for name in [named] if isinstance(named, str) else named:
            is_member = by_member and format_of(name).extension in _RASTER_EXTENSIONS
            if not (is_member or name in known or name.partition(".")[0] in known):
                fields = [*sorted(known), *["members such as 'jpg'"] * by_member]
                raise UsageError(
                    f"{stage.label} is limited to {name!r}, but the fields are {', '.join(fields)}; "
                    "correct it or, if a Map adds it, declare it with Map(..., kinds=)."
                )


def _added(stage: Stage) -> Iterable[str]:
    match stage:
        case Composite():
            return [stage.into]
        case Map():
            return stage.kinds or ()
        case AssembleScene():
            return [*(stage.views or ()), *(stage.shared or ())]
        case Tile():
            return ["video"]
    return ()
