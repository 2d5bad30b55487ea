from dataclasses import KW_ONLY, dataclass
from random import Random

from shardflow.codecs.registry import CODECS
from shardflow.errors import BadDataError
from shardflow.sample import FIELDS, KEY, NOTES, Item, Kinds
from shardflow.shards.columns import describe
from shardflow.shards.grouping import metadata_of
from shardflow.shards.layout import Layout, Selection
from shardflow.shards.writer import frame_rate
from shardflow.stages.fields.opening import Decoding, hold_members, load_item, open_item
from shardflow.stages.stage import Edit, require


@dataclass
class Decode(Edit):
    """Turn members into tensors and values. Without it they stay bytes.

    A `Pipeline` decodes only what its stages keep, wherever among them this one stands. `exact` resizes
    from the full picture. `fields` and `kinds` are for a `webdataset.DataPipeline`, and mean what they do
    on `Shards`.
    """

    _: KW_ONLY
    exact: bool = False
    fields: Selection | None = None
    kinds: Kinds | None = None
    draws = False

    def __post_init__(self) -> None:
        self.decoding = Decoding(dict(CODECS), self.exact)
        self._layout = Layout(None, self.fields, self.kinds)

    def apply(self, item: Item, rng: Random) -> Item:
        if FIELDS in item:
            return item
        members = {suffix: data for suffix, data in item.items() if isinstance(data, bytes)}
        require(KEY in item, f"Decode takes webdataset's raw samples, and got a dict without {KEY}.")
        metadata = metadata_of(members)
        record, read = hold_members(item[KEY], members, frame_rate(metadata))
        try:
            decoded = load_item(open_item(record, self._layout, self.decoding), read)
        except BadDataError as error:
            raise BadDataError(f"sample {item[KEY]!r}, {error}") from error.__cause__
        decoded[NOTES]["row"] = describe(record, self._layout, metadata)
        return {name: value for name, value in item.items() if name not in members} | decoded
