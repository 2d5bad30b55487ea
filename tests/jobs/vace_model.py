"""A toy module for scripts/train_vace.py, which notes every item that it is given."""

import json
import os
import zlib

import numpy as np
import torch


class Toy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.calls = torch.nn.Parameter(torch.zeros(3)), 0

    def forward(self, item):
        self.calls += 1
        if self.calls == int(os.environ.get("TOY_CRASH_AT", 0)):
            raise RuntimeError("the planned crash")
        target, control = (np.stack(item[name]) for name in ("video", "vace_video"))
        with open(f"{os.environ['TOY_LOG']}.{os.environ['RANK']}", "a") as log:
            print(json.dumps([item["_window_name"], item["__padding__"], zlib.crc32(control)]), file=log)
        return ((torch.tensor(control) * self.gain - torch.tensor(target)) / 255).square().mean()
