"""What is behind `shardflow info`, `preview` and `profile`. Those for `info` do not import torch."""
