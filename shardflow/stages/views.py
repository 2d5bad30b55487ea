from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random

from shardflow.sample import FIELDS, Field, Item, Kind
from shardflow.stages.fields import edits
from shardflow.stages.fields.pending import stack
from shardflow.stages.stage import Edit, Rows, Stage, checked, require, require_counts


class Views(Edit):
    """`count` independent draws of the stages on one item, stacked along a new first dimension.

    The footage is decoded once for all of them. Later stages make one draw for all the views.
    """

    def __init__(self, count: int, *stages: Stage) -> None:
        require_counts("Views", count=count)
        self.count, self.stages = count, [part for stage in stages for part in checked(stage).parts()]
        for stage in self.stages:
            require(not stage.shapes_epoch, f"{stage!r} sets which items there are; put it before Views.")

    def parts(self) -> Sequence[Stage]:
        return [Repeat(self.count), *(EachView(stage, self.count) for stage in self.stages)]

    def __repr__(self) -> str:
        return f"Views({', '.join(map(repr, [self.count, *self.stages]))})"


@dataclass
class Repeat(Edit):
    """Give every field that stages can change a first dimension of `count` equal entries."""

    count: int
    draws = False

    def apply(self, item: Item, rng: Random) -> Item:
        repeated = {name: field for name, field in edits.fields_of(item).items() if field.kind != Kind.OPAQUE}
        for name in repeated:
            item[name] = [item[name]] * self.count
        item[FIELDS] = item[FIELDS] | _restacked(repeated, +1)
        return item


@dataclass
class EachView(Stage):
    """Run a stage on each entry of the first dimension, with a draw of its own."""

    stage: Stage
    count: int

    def __post_init__(self) -> None:
        self.needs_values, self.selects = self.stage.needs_values, self.stage.selects

    @property
    def label(self) -> str:
        return self.stage.label

    def columns(self, available: Sequence[str]) -> Sequence[str]:
        return self.stage.columns(available)

    def plan(self, rows: Rows) -> None:
        self.stage.plan(rows)

    def apply(self, item: Item, rng: Random) -> Item:
        return join_views(item, [self.stage.apply(view, rng) for view in split_views(item, self.count)])


def unwrapped(stage: Stage) -> Stage:
    """The stage that does the work, inside however many `Views`."""
    return unwrapped(stage.stage) if isinstance(stage, EachView) else stage


def split_views(item: Item, count: int) -> list[Item]:
    stacked = {name: field for name, field in edits.fields_of(item).items() if field.stacked}
    shared = item | {FIELDS: item[FIELDS] | _restacked(stacked, -1)}
    return [shared | {name: item[name][number] for name in stacked} for number in range(count)]


def join_views(original: Item, views: list[Item]) -> Item:
    """Stack what was split or has been changed. Everything else stays single."""
    fields, single = views[0][FIELDS], Field()
    varied = {
        name: fields.get(name, single)
        for name in views[0]
        if not name.startswith("__")
        and (
            original[FIELDS].get(name, single).stacked
            or any(name not in original or view[name] is not original[name] for view in views)
        )
    }
    stacked = {name: stack([view[name] for view in views]) for name in varied}
    return views[0] | stacked | {FIELDS: fields | _restacked(varied, +1)}


def _restacked(fields: dict[str, Field], more: int) -> dict[str, Field]:
    return {name: replace(field, stacked=field.stacked + more) for name, field in fields.items()}
