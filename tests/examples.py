"""Runs the code on a page of the docs."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
_BLOCK = re.compile(r"(?P<skip><!-- not run -->\n+)?^```(?P<language>\w*)\n(?P<code>.*?)^```$", re.M | re.S)


def run_examples(page, cwd):
    """Run the Python blocks, and the shell blocks that start with `shardflow`. Returns the names defined."""
    names, ran = {"__name__": "example"}, 0
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with contextlib.chdir(cwd):
        for block in _BLOCK.finditer((ROOT / page).read_text()):
            if block["skip"]:
                continue
            if block["language"] == "python":
                exec(compile(block["code"], page, "exec"), names)
                ran += 1
            elif block["language"] == "sh" and block["code"].startswith("shardflow"):
                subprocess.run(["bash", "-ec", block["code"]], check=True, env=os.environ | {"PATH": path})
                ran += 1
    assert ran, f"{page} has no example to run"
    return names
