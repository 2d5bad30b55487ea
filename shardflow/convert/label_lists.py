"""The label lists of Kinetics, UCF101, HMDB51 and MMAction2, as rows of a table."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardflow.codecs import picture, video
from shardflow.codecs.tables import Row, clean_path, read_json, read_lines
from shardflow.convert.reader import Options
from shardflow.errors import UsageError

CLAIMED_FRAMES = "__claimed_frames__"  # checked against the folder, and never stored
MEDIA_EXTENSION = re.compile(rf"\.({'|'.join([*video.EXTENSIONS, *picture.EXTENSIONS])})$", re.I)

_UCF = re.compile(r"(train|test)list0*(\d+)\.txt", re.I)
_HMDB = re.compile(r"(.+)_test_split(\d+)\.txt", re.I)
_HMDB_SPLITS = {0: "unused", 1: "train", 2: "test"}
_SPLIT_WORD = re.compile(r"(?<![a-z])(train|validation|val|test)(?=list|[^a-z]|$)")
_LAST_NUMBER = re.compile(r"[\s,;](-?\d{1,18})$")
_PADDING = " \t,;"
_LAYOUTS = ("label", "label,num_frames", "num_frames,label", "labels", "num_frames,labels")


def lists_in(folder: Path, options: Options) -> list[Path]:
    """The files of one of UCF101's or HMDB51's three folds, or those named after a split."""
    files = sorted(path for path in folder.iterdir() if path.is_file() and not path.name.startswith("."))
    folds = {
        path: found[2] for path in files if (found := _UCF.fullmatch(path.name) or _HMDB.fullmatch(path.name))
    }
    if folds:
        fold = options.settings.get("fold", "1")
        if fold not in folds.values():
            raise UsageError(
                f"{folder} has no fold {fold!r}; it has {', '.join(sorted(set(folds.values())))}."
            )
        return [path for path in folds if folds[path] == fold]
    if named := [path for path in files if split_of(path) and path.suffix in (".csv", ".txt", ".json")]:
        return named
    raise UsageError(f"{folder} holds no label lists, such as train.csv or trainlist01.txt; name the file.")


def split_of(path: Path) -> str | None:
    words = set(_SPLIT_WORD.findall(path.stem.lower()))
    return words.pop() if len(words) == 1 else None


def looks_like_list(lines: list[tuple[int, str]]) -> bool:
    """As opposed to a table, whose header has as many cells as its rows and no number at its end."""
    filled = [text for _, line in [*lines[:10], *lines[-10:]] if (text := line.strip(_PADDING))] or [""]
    first, last = filled[0], filled[-1]
    separators = [len(re.findall(r"[,;\t|]", line)) for line in (first, last)]
    if separators[0] == separators[1] > 0 and not _LAST_NUMBER.search(first[-20:]):
        return False
    return bool(_LAST_NUMBER.search(last[-20:])) or not separators[1]


def read_annotation(path: Path, options: Options) -> list[Row]:
    """`{"annotation": {"juggling/v1": {"class": 3, "num_frames": 300}}}`."""
    document = read_json(path)
    entries = document.get("annotation") if isinstance(document, dict) else None
    if not isinstance(entries, dict) or not all(isinstance(entry, dict) for entry in entries.values()):
        raise UsageError(f'"annotation" in {path} must map each video to an object with its "class".')
    names = {"class": "label", "num_frames": CLAIMED_FRAMES}
    rows = [
        {"label": -1} | {names.get(name, name): value for name, value in entry.items()} | {"path": video_path}
        for video_path, entry in entries.items()
    ]
    return _named(rows, _classes(path, options), path, options)


def read_list(path: Path, lines: list[tuple[int, str]], options: Options) -> list[Row]:
    """Lines of `path [label [num_frames]]`."""
    if hmdb := _HMDB.fullmatch(path.name):
        return _read_hmdb(path, hmdb[1], lines, options)
    classes, entries = _classes(path, options), list(_entries(lines))
    if _UCF.fullmatch(path.name) and not all(len(numbers) == 2 for _, _, numbers in entries):
        # The published lists count from 1, and those for testing have no labels: the folder tells.
        if not classes:
            raise UsageError(f"{path} needs classInd.txt beside it, or --set classes=FILE.")
        labels, rows = options.labels(classes), []
        for number, name, _ in entries:
            if (folder := ["", *name.split("/")][-2]) not in labels:
                raise UsageError(f"Line {number} of {path} is in {folder!r}, which is not a listed class.")
            rows.append({"path": name, "label": labels[folder], "class_name": folder})
        return rows
    layout = options.settings.get("columns")
    if layout is not None and layout not in _LAYOUTS:
        raise UsageError(f"columns={layout} is not a layout; use {' or '.join(_LAYOUTS)}.")
    widths = {len(numbers) for _, _, numbers in entries} - {0}
    names = (layout or ("label,num_frames" if widths == {2} else "label")).split(",")
    return _named([_row(path, names, *entry) for entry in entries], classes, path, options)


def _entries(lines: list[tuple[int, str]]) -> Iterator[tuple[int, str, list[int]]]:
    for number, line in lines:
        line, numbers = line.strip(_PADDING), []
        while last := _LAST_NUMBER.search(line[-20:]):
            line = line[: -len(last[0])].rstrip(_PADDING)
            numbers.append(int(last[1]))
        if line:
            yield number, clean_path(line.strip('"')), numbers[::-1]


def _row(path: Path, names: list[str], line: int, name: str, numbers: list[int]) -> Row:
    values: list[Any] = numbers
    if names[-1] == "labels":
        values = [*numbers[: len(names) - 1], numbers[len(names) - 1 :]]
    if numbers and len(values) != len(names):
        raise UsageError(
            f"Line {line} of {path} has {len(numbers)} numbers after {name!r}, not {','.join(names)}; "
            f"say what they are with --set columns= and one of {' or '.join(_LAYOUTS)}, "
            "or put quotes around a path that ends in a number."
        )
    row = dict(zip(names, values, strict=True)) if numbers else {"label": -1}
    return {"path": name, CLAIMED_FRAMES: row.pop("num_frames", None)} | row


def _read_hmdb(path: Path, class_name: str, lines: list[tuple[int, str]], options: Options) -> list[Row]:
    classes = sorted(
        {found[1] for file in path.parent.glob("[!.]*") if (found := _HMDB.fullmatch(file.name))}
    )
    shared, rows = {"label": options.labels(classes)[class_name], "class_name": class_name}, []
    for number, name, numbers in _entries(lines):
        if len(numbers) != 1 or numbers[0] not in _HMDB_SPLITS:
            raise UsageError(f"Line {number} of {path} must end in 1 (train), 2 (test) or 0 (unused).")
        rows.append({"path": f"{class_name}/{name}", "split": _HMDB_SPLITS[numbers[0]]} | shared)
    return rows


def _classes(path: Path, options: Options) -> list[str]:
    """The names in label order: `1 Archery` as in classInd.txt, or one on each line."""
    beside = [path.with_name(name) for name in ("classInd.txt", "label_map.txt")]
    if not (file := options.settings.get("classes") or next(filter(Path.exists, beside), None)):
        return []
    names = [line for _, line in read_lines(file)]
    numbered = [
        (int(found[1]), found[2]) for name in names if (found := re.fullmatch(r"(\d+)[\s,;]+(.+)", name))
    ]
    return [name for _, name in sorted(numbered)] if len(numbered) == len(names) else names


def _named(rows: list[Row], classes: list[str], path: Path, options: Options) -> list[Row]:
    labels = options.labels(classes) if classes else {}
    for row in rows if classes else ():
        if isinstance(label := row.get("label"), int) and label >= 0:
            if label >= len(classes):
                raise UsageError(
                    f"{path} gives {row['path']} the label {label}, but {len(classes)} classes are named; "
                    "labels count from 0."
                )
            row |= {"label": labels[classes[label]], "class_name": classes[label]}
    return rows
