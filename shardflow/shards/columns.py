"""The planning index: a row of scalars for each sample, for filters, windows and buckets to work on."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardflow.codecs import video
from shardflow.errors import BadDataError
from shardflow.sample import KEY, Size
from shardflow.shards.layout import Layout, main_slot
from shardflow.shards.names import printable
from shardflow.shards.record import Record

Row = dict[str, Any]

# What the index measures. These win over metadata of the same name, which may be wrong.
MEASURED = pa.schema(
    {
        KEY: pa.string(),
        "num_frames": pa.int64(),
        "fps": pa.float64(),
        "duration": pa.float64(),
        "height": pa.int32(),
        "width": pa.int32(),
        "num_views": pa.int32(),
        "num_bytes": pa.int64(),
    }
)


def describe(record: Record, layout: Layout, metadata: Mapping[str, Any]) -> Row:
    arrangement = layout.arrange(record.suffixes)
    start, stop = record.span
    measured: Row = {KEY: printable(record.key), "num_bytes": stop - start}
    if layout.schema and any(field.axis == "view" for field in layout.schema.values()):
        views = {name.partition(".")[2] for name in arrangement.fields if name not in layout.schema}
        measured["num_views"] = len(views - {""})
    if slot := main_slot(arrangement):
        with suppress(BadDataError):  # the columns stay null, and the sample fails when it is loaded
            first, detail = record.member(slot.positions[0]), record.detail(slot.positions[0])
            measured["height"], measured["width"] = first.height, first.width
            frames = len(slot.positions) if slot.series else None
            if slot.format.extension in video.EXTENSIONS:
                table = video.VideoTable.unpack(detail)
                measured |= {"num_frames": table.num_frames, "fps": table.fps, "duration": table.duration}
            elif detail:
                per_frame = slot.field.axis is not None and not slot.series
                measured["height"], measured["width"] = array_size(detail[per_frame:])
                frames = detail[0] if per_frame else frames
            if frames is not None:
                duration = frames / record.fps if record.fps else None
                measured |= {"num_frames": frames, "fps": record.fps, "duration": duration}
    return _scalars(metadata) | measured


def array_size(shape: Sequence[int]) -> Size:
    """Of one picture stored as an array: [H, W], [H, W, 3] or [C, H, W]."""
    if len(shape) < 2:
        raise BadDataError(f"an array of shape {tuple(shape)} is not a picture")
    return (shape[0], shape[1]) if len(shape) == 3 and shape[2] == 3 else (shape[-2], shape[-1])


def _scalars(metadata: Mapping[str, Any], prefix: str = "") -> Row:
    """`{"quality": {"iou": 0.9}}` gives the column `quality.iou`. Lists stay in the tar alone."""
    row: Row = {}
    for name, value in metadata.items():
        if isinstance(value, str):
            row[printable(f"{prefix}{name}")] = printable(value)
        elif isinstance(value, (int, float)):
            row[printable(f"{prefix}{name}")] = value
        elif isinstance(value, Mapping) and not prefix:
            row |= _scalars(value, f"{name}.")
    return row


def to_table(rows: Sequence[Row]) -> pa.Table:
    names = dict.fromkeys([*MEASURED.names, *(name for row in rows for name in row)])
    return pa.table({name: _column(name, [row.get(name) for row in rows]) for name in names})


def to_parquet(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd")
    return sink.getvalue().to_pybytes()


def _fitting(value: Any, kind: pa.DataType) -> Any:
    """Where nothing was measured, metadata of the same name may hold anything."""
    try:
        return pa.scalar(value, kind).as_py()
    except (pa.ArrowException, OverflowError):
        return None


def _column(name: str, values: list[Any]) -> pa.Array:
    if name in MEASURED.names:
        kind = MEASURED.field(name).type
        with suppress(pa.ArrowException, OverflowError):
            return pa.array(values, kind)
        return pa.array([_fitting(value, kind) for value in values], kind)
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError):
        return pa.array([v if v is None or isinstance(v, str) else json.dumps(v) for v in values])


def common_schema(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Every column of any of them. Whole and fractional numbers meet as floats; other mixtures as text."""
    types: dict[str, pa.DataType] = {}
    for schema in schemas:
        for name, kind in zip(schema.names, schema.types, strict=True):
            known = types.setdefault(name, kind)
            if known != kind:
                types[name] = pa.float64() if {known, kind} == {pa.int64(), pa.float64()} else pa.string()
    return pa.schema(types)


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    present = set(table.column_names)
    columns = [
        table[field.name].cast(field.type, safe=False)
        if field.name in present
        else pa.nulls(table.num_rows, field.type)
        for field in schema
    ]
    return pa.table(columns, schema=schema)
