import logging
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from random import Random
from typing import Literal

from shardflow.errors import BadDataError
from shardflow.sample import FIELDS, KEY, VIEW_IDS, Field, Item, Kind
from shardflow.shards.scenes import SceneNames
from shardflow.stages.fields import edits
from shardflow.stages.fields.pending import stack
from shardflow.stages.stage import Edit, require

_log = logging.getLogger("shardflow")
_MAX_REPORTS = 10


@dataclass
class AssembleScene(Edit):
    """Line up a scene's members by view: each per-view field gets one entry for each of `view_ids`.

    A converted dataset needs no arguments. For other tars, `views` names the members, with `*` for the
    view's id, as in `{"depth": "depth_*.png"}`. `shared` does so for the members of the whole scene; once it
    is given, any others are reported and left out. `only` keeps just those fields.

    A view that lacks a field is dropped from all of them or, with `incomplete="keep"`, has None there.
    Fields in `optional` never make a view incomplete.
    """

    views: Mapping[str, str] | None = None
    shared: Mapping[str, str] | None = None
    _: KW_ONLY
    only: Collection[str] | None = None
    optional: Collection[str] = ()
    incomplete: Literal["drop", "keep"] = "drop"
    draws = False
    selects = True

    def __post_init__(self) -> None:
        require(self.incomplete in ("drop", "keep"), f"incomplete={self.incomplete!r}; use 'drop' or 'keep'.")
        self._names, self._reported = SceneNames(self.views, self.shared), set[str]()
        # Sorted, since a saved state holds this stage's text, and a set's varies between processes.
        self.only, self.optional = self.only and _sorted(self.only), _sorted(self.optional)

    def apply(self, item: Item, rng: Random) -> Item:
        fields: dict[str, Field] = {}
        per_view: dict[str, Item] = {name: {} for name in self.views or () if self._wants(name)}
        scene, seen = dict(item), set[str | None]()
        for member, field in edits.fields_of(item).items():
            value = scene.pop(member)
            name, view = self._names.place(member) or (None, None)
            seen.add(view)
            if name is None:
                self._report(member, item)
            elif self._wants(name) and view is None:
                scene[name], fields[name] = value, field
            elif self._wants(name) and view is not None:
                require(not field.axis, f"{member!r} is footage, and a view can only be a still or a value.")
                if view in per_view.setdefault(name, {}):
                    raise BadDataError(f"field {name!r}: two members hold view {view!r}; remove one")
                per_view[name][view] = value
                fields[name] = fields.get(name) or _of_views(field)
        if not any(seen):
            raise BadDataError("it has no views; AssembleScene(views=...) says how their members are named")
        ids = scene[VIEW_IDS] = self._view_ids(sorted(filter(None, seen)), per_view)
        for name, values in per_view.items():
            scene[name] = stack([values.get(view) for view in ids])
        # The order of `views` decides which map is the main one, whatever the order in the tar.
        ordered = {name: fields.get(name, _VALUES) for name in per_view}
        scene[FIELDS] = ordered | fields | {VIEW_IDS: _VALUES}
        return scene

    def _wants(self, name: str) -> bool:
        return self.only is None or name in self.only

    def _view_ids(self, ids: list[str], per_view: Mapping[str, Item]) -> list[str]:
        if self.incomplete == "keep":
            return ids
        needed = {name: values for name, values in per_view.items() if name not in self.optional}
        complete = [view for view in ids if all(view in values for values in needed.values())]
        if not complete:
            lacking = ", ".join(name for name, values in needed.items() if ids[0] not in values)
            raise BadDataError(
                f"none of its {len(ids)} views is complete ({ids[0]!r} lacks {lacking}); "
                'pass incomplete="keep" to get None for what is missing'
            )
        return complete

    def _report(self, member: str, item: Item) -> None:
        if member not in self._reported and len(self._reported) < _MAX_REPORTS:
            self._reported.add(member)
            _log.warning("Scene %r has the unknown member %r, which is left out.", item.get(KEY), member)


_VALUES = Field(Kind.VALUE, "view")


def _of_views(field: Field) -> Field:
    return _VALUES if field.kind == Kind.OPAQUE else replace(field, axis="view")


def _sorted(names: Collection[str]) -> list[str]:
    return [names] if isinstance(names, str) else sorted(names)
