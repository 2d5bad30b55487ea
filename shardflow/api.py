"""The names that `import shardflow as sf` gives."""

from shardflow.codecs.registry import register_codec
from shardflow.errors import BadDataError, ShardflowError, StorageError, UsageError
from shardflow.pipeline.batch import collate
from shardflow.pipeline.loader import Loader
from shardflow.pipeline.mix import Mix
from shardflow.pipeline.pipeline import Pipeline
from shardflow.pipeline.shards import Shards
from shardflow.pipeline.stream import Stream
from shardflow.stages.augment import Augment
from shardflow.stages.augment.affine import RandomAffine
from shardflow.stages.augment.colour import ColorJitter, GaussianBlur, Grayscale
from shardflow.stages.augment.crop import HorizontalFlip, RandomCrop, RandomResizedCrop
from shardflow.stages.augment.op import Op
from shardflow.stages.bucket import Bucket
from shardflow.stages.crops import Crops
from shardflow.stages.decode import Decode
from shardflow.stages.filter import Filter
from shardflow.stages.letterbox import Letterbox
from shardflow.stages.map import Map
from shardflow.stages.resize import Resize
from shardflow.stages.stage import Stage
from shardflow.stages.stride_sample import StrideSample
from shardflow.stages.views import Views
from shardflow.stages.window import Window
from shardflow.storage import Cache

__all__ = [
    "Augment",
    "BadDataError",
    "Bucket",
    "Cache",
    "ColorJitter",
    "Crops",
    "Decode",
    "Filter",
    "GaussianBlur",
    "Grayscale",
    "HorizontalFlip",
    "Letterbox",
    "Loader",
    "Map",
    "Mix",
    "Op",
    "Pipeline",
    "RandomAffine",
    "RandomCrop",
    "RandomResizedCrop",
    "Resize",
    "ShardflowError",
    "Shards",
    "Stage",
    "StorageError",
    "Stream",
    "StrideSample",
    "UsageError",
    "Views",
    "Window",
    "collate",
    "register_codec",
]
