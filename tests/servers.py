"""Real servers on loopback, as context managers and as fixtures."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from dataclasses import dataclass, replace

import pytest

from tests.fault_proxy import fault_proxy
from tests.http_server import http_server

KEY, SECRET = "testkey", "testsecret"
MINIO_SETTINGS = {
    "MINIO_ROOT_USER": KEY,
    "MINIO_ROOT_PASSWORD": SECRET,
    "MINIO_UPDATE": "off",
    "MINIO_BROWSER": "off",
    "MINIO_CALLHOME_ENABLE": "off",
}


@dataclass(frozen=True)
class Bucket:
    url: str
    endpoint: str

    @property
    def options(self):
        return {"key": KEY, "secret": SECRET, "endpoint_url": self.endpoint}

    def through(self, proxy):
        """The same bucket, reached by way of a fault proxy."""
        return replace(self, endpoint=proxy.url)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def s3_server():
    """Yield the endpoint of MinIO, or of moto where MinIO is not installed."""
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # no client may look for credentials on the network
    port = free_port()
    with tempfile.TemporaryDirectory(prefix="s3-") as data:
        if shutil.which("minio"):
            command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", data]
        else:
            command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        environment = {**os.environ, **MINIO_SETTINGS}
        process = subprocess.Popen(
            command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        try:
            _wait_for(port, process)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()
            process.wait()


def _wait_for(port, process):
    deadline = time.monotonic() + 60
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.05)
    raise RuntimeError(f"{process.args} did not start")


def new_bucket(endpoint):
    import s3fs

    bucket = Bucket(f"s3://test-{uuid.uuid4().hex[:12]}", endpoint)
    # MinIO answers 503 for a moment after it starts listening.
    retries = {"mode": "standard", "max_attempts": 10}
    s3fs.S3FileSystem(**bucket.options, config_kwargs={"retries": retries}).mkdir(bucket.url)
    return bucket


@pytest.fixture(scope="session")
def s3_endpoint():
    with s3_server() as endpoint:
        yield endpoint


@pytest.fixture
def s3(s3_endpoint):
    """An empty Bucket."""
    return new_bucket(s3_endpoint)


@pytest.fixture(scope="session")
def _s3_proxy(s3_endpoint):
    # One address for the whole session, since each new one costs an S3 client.
    with fault_proxy(s3_endpoint) as proxy:
        yield proxy


@pytest.fixture
def s3_proxy(_s3_proxy):
    """A FaultProxy in front of the S3 server: read through it with `s3.through(s3_proxy).options`."""
    _s3_proxy.configure()
    _s3_proxy.script()
    _s3_proxy.reset_counts()
    return _s3_proxy


@pytest.fixture
def http(tmp_path_factory):
    """An HTTP server whose `url` serves the empty folder `root`."""
    with http_server(tmp_path_factory.mktemp("served")) as server:
        yield server


@pytest.fixture
def http_proxy(http):
    with fault_proxy(http.url) as proxy:
        yield proxy
