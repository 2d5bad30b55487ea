"""`--optimize` and `--short-side`: re-encode a sample's fields by their kinds."""

from shardflow.convert.optimize.fields import Recoder

__all__ = ["Recoder"]
