"""Sends each member of a sample to the encoder for its kind, and keeps annotations in step with pictures."""

from dataclasses import replace

from shardflow.codecs import arrays, picture, video
from shardflow.codecs.registry import guarded
from shardflow.convert.optimize import annotations, stills, videos
from shardflow.convert.optimize.members import Place, Recoded, inflated, members_of, size_at, with_members
from shardflow.convert.optimize.pixels import MAX_GROWTH, scaled_size
from shardflow.errors import BadDataError, UsageError
from shardflow.sample import RASTERS, Field, Kind, Kinds, Size, main_raster, parse_kinds
from shardflow.shards.columns import array_size
from shardflow.shards.writer import Content, Sample


class Recoder:
    def __init__(self, kinds: Kinds, *, optimize: bool, short_side: int | None) -> None:
        self._kinds, self._optimize, self._short_side = parse_kinds(kinds), optimize, short_side
        self.misfits = 0  # videos that could not keep the bounds on both quality and size

    def __call__(self, sample: Sample) -> Sample:
        declared = {name: self._kinds[name] for name in sample.fields if name in self._kinds}
        if (main := main_raster(declared)) is None:
            return sample
        fields = dict(sample.fields)
        sizes: dict[Place, Size] = {}  # of the main picture; for a view that lacks it, of another
        rasters = (name for name, field in declared.items() if field.kind in RASTERS)
        for name in sorted(rasters, key=lambda name: name != main):
            recoded = {}
            for place, content in members_of(fields[name]).items():
                size, recoded[place] = self._raster(content, declared[name], place, is_main=name == main)
                if size and (name == main or isinstance(place, str)):
                    sizes.setdefault(place, size)
                elif size and sizes and not declared[name].free:
                    _check_size(name, size, size_at(sizes, place))
            fields[name] = with_members(fields[name], recoded)
        if (short_side := self._short_side) and any(min(size) > short_side for size in sizes.values()):
            annotations.refuse_undeclared(sample, declared)
            for name, field in declared.items():
                recoded = {
                    place: annotations.scale(content, field, sizes, place, short_side)
                    for place, content in members_of(fields[name]).items()
                }
                fields[name] = with_members(fields[name], recoded)
        return replace(sample, fields=fields)

    def _raster(
        self, content: Content, field: Field, place: Place, *, is_main: bool
    ) -> tuple[Size | None, Recoded]:
        """The member's size before scaling, and what replaces it."""
        smooth = field.kind == Kind.PICTURE
        with inflated(content) as (extension, data):
            if extension in video.EXTENSIONS and field.kind != Kind.DEPTH:
                table = video.probe(data)
                if not (new := self._new_size(table.size)):
                    return table.size, None
                if smooth:
                    encoded = videos.recode_footage(data, table, new)
                    self.misfits += not encoded or len(encoded.data) > MAX_GROWTH * len(data)
                    return table.size, encoded
                return table.size, videos.recode_maps(data, table, new, as_video=is_main or place is not None)
            if extension in picture.EXTENSIONS:
                size = picture.probe(whole := bytes(data))
                if smooth:
                    new = self._new_size(size)
                    return size, new and stills.recode_picture(whole, size, new)
                array, per_frame = picture.decode_values(whole, rgb=field.rgb), False
            elif extension == "npy":
                array, per_frame = guarded(arrays.decode, bytes(data)), field.axis == "time" and place is None
            elif self._short_side:
                raise UsageError(
                    f"--short-side cannot scale a {field.kind} stored as {extension}; store it as PNG or npy."
                )
            else:
                return None, None
        # Even maps that keep their size become arrays, since all frames of a field must have one format.
        size = array_size(array.shape[per_frame:])
        new = scaled_size(size, self._short_side)
        return size, stills.compressed(stills.scale_array(array, new, per_frame=per_frame, smooth=smooth))

    def _new_size(self, size: Size) -> Size | None:
        """None if there is nothing to do."""
        new = scaled_size(size, self._short_side)
        return new if self._optimize or new != size else None


def _check_size(name: str, size: Size, main: Size) -> None:
    """Scaling could round two sizes to one, and so hide the fault."""
    if size != main:
        raise BadDataError(
            f"field {name!r} is {size[1]}x{size[0]}, but the main picture is {main[1]}x{main[0]}"
        )
