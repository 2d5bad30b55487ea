"""HoHo scenes, as the entries that hoho2025's code takes."""

from collections.abc import Collection, Sequence
from typing import Any, Literal

import numpy as np

from shardflow.pipeline.pipeline import Pipeline
from shardflow.recipes.hoho_source import open_scenes
from shardflow.recipes.options import split_options
from shardflow.sample import KEY, VIEW_IDS, Item, Size
from shardflow.shards import hoho
from shardflow.shards.tar_set import Locations
from shardflow.stages.assemble_scene import AssembleScene
from shardflow.stages.decode import Decode
from shardflow.stages.map import Map
from shardflow.stages.resize import Resize
from shardflow.stages.sample_views import SampleViews
from shardflow.stages.stage import Stage, require
from shardflow.stages.to_pil import ToPIL


def hoho_scenes(
    url: Locations,
    *,
    split: str | None = None,
    views: int | tuple[int, int] | SampleViews | None = None,
    size: int | Size | None = None,
    fields: Collection[str] | None = None,
    incomplete: Literal["drop", "keep"] = "drop",
    stages: Sequence[Stage] = (),
    **options: Any,
) -> Pipeline:
    """Scenes from the published tars, or from `shardflow convert hoho`.

    `views` draws so many of each scene's views. `size` is a short side, or a height and a width; `K` and the
    COLMAP cameras follow it. `fields` reads only those. A view that lacks one of them is dropped or, with
    `incomplete="keep"`, has None there. `stages` run last, before the maps become PIL images.
    """
    fields = [fields] if isinstance(fields, str) else fields
    for name in fields or ():
        require(name in hoho.KINDS, f"{name!r} is not a field of HoHo; use {', '.join(hoho.KINDS)}.")
    source_options, options = split_options(options)
    source, of_split = open_scenes(url, split, source_options)
    assemble = AssembleScene(
        hoho.VIEWS, hoho.SHARED, only=fields, optional=[hoho.POSE_FLAG], incomplete=incomplete
    )
    first = [*of_split, Decode(), assemble]
    if views is not None:
        first.append(views if isinstance(views, SampleViews) else SampleViews(views))
    if size is not None:
        has_maps = fields is None or not {"depth", "ade", "gestalt"}.isdisjoint(fields)
        require(has_maps, "size= needs a map to go by; add depth, ade or gestalt to fields.")
        first.append(Resize(*np.atleast_1d(size).tolist()))
    return Pipeline(source, *first, *stages, ToPIL(), Map(as_entry), **options)


def as_entry(scene: Item) -> Item:
    """Lists throughout, since consumers test whether they are empty."""
    entry = {"order_id": hoho.order_id(scene[KEY]), "image_ids": scene.pop(VIEW_IDS)}
    for name in scene.keys() & {"K", "R", "t"}:
        scene[name] = [None if value is None else np.asarray(value) for value in scene[name]]
    if hoho.POSE_FLAG in scene:
        scene[hoho.POSE_FLAG] = [None if flag is None else bool(flag) for flag in scene[hoho.POSE_FLAG]]
    for name in scene.keys() & hoho.WIREFRAME:
        scene[name] = scene[name].tolist()
    return entry | scene
