"""The manifest: a small JSON file, written last, that says what a finished dataset consists of."""

import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from shardflow.errors import UsageError
from shardflow.storage import Storage, join, redact

FORMAT_VERSION = 1
MANIFEST = "shardflow.json"
UNFINISHED = "unfinished.json"  # lies in a dataset's folder while a conversion is under way

_LEAVES_THE_DATASET = re.compile(r"^/|^[A-Za-z][\w+.-]*:|(^|/)\.\.(/|$)|\\")


class Shard(NamedTuple):
    path: str  # of the tar, relative to the dataset
    size: int
    samples: int
    id: str  # a digest of every record, and so of every member's bytes
    block_samples: int  # records in each block of its reading index

    @property
    def index_path(self) -> str:
        return index_path(self.path)


def index_path(tar_path: str) -> str:
    return f"index/{tar_path}.idx"


@dataclass
class Manifest:
    shards: list[Shard]
    tables: list[str]  # Parquet files that together hold a row for each sample, in order
    fields: dict[str, str] | None = None  # kinds by name; None for tars that shardflow did not write
    info: dict[str, Any] = field(default_factory=dict)  # class names, and how the dataset was converted

    @classmethod
    def read(cls, storage: Storage, folder: str) -> Self:
        url = join(folder, MANIFEST)
        text = storage.read(url)
        try:
            stored = json.loads(text)
            version = stored["format"]
            if version == FORMAT_VERSION:
                shards = [Shard(*shard) for shard in stored["shards"]]
                manifest = cls(shards, stored["tables"], stored["fields"], stored["info"])
                paths = [*manifest.tables, *(shard.path for shard in shards)]
                outside = next(filter(_LEAVES_THE_DATASET.search, paths), None)
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(
                f"{redact(url)} is damaged ({error!r}); rebuild it with `shardflow index`."
            ) from None
        if version != FORMAT_VERSION:
            raise UsageError(f"{redact(url)} has format {version}; upgrade shardflow to open it.")
        if outside is not None:
            raise UsageError(f"{redact(url)} names {outside!r}, which is not a path inside its dataset.")
        return manifest

    def write(self, storage: Storage, folder: str) -> None:
        head = {"format": FORMAT_VERSION, "fields": self.fields, "info": self.info, "tables": self.tables}
        shards = ",\n".join(f"  {json.dumps(shard)}" for shard in self.shards)
        text = json.dumps(head, indent=1).removesuffix("\n}") + f',\n "shards": [\n{shards}\n ]\n}}\n'
        storage.write(join(folder, MANIFEST), text.encode())
