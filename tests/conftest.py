import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

pytest_plugins = ["tests.servers"]

# A shell starts background jobs with Ctrl-C ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def corpus():
    """The folder of public media files that SHARDFLOW_CORPUS names."""
    if not os.environ.get("SHARDFLOW_CORPUS"):
        pytest.skip("SHARDFLOW_CORPUS is not set")
    return Path(os.environ["SHARDFLOW_CORPUS"]).resolve()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["SHARDFLOW_CACHE"] = str(tmp_path_factory.mktemp("cache"))
