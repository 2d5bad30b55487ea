"""A real two-node Ray cluster on this machine, which can reach nothing but itself.

A starting cluster asks the clouds' metadata addresses where it is, unless HOME holds a bootstrap
configuration. So it gets a HOME that has one, and a network namespace with only loopback.
"""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

_ISOLATED = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
_NODES = """
import os, sys
from ray.cluster_utils import Cluster

node = {"num_cpus": 1, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}
node |= {"include_dashboard": False}
alert = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0}
cluster = Cluster(initialize_head=True, head_node_args=node | {"_system_config": alert})
(raylet,) = cluster.add_node(**node).all_processes["raylet"]
print("ready", cluster.address, raylet.process.pid, os.environ.get("RAY_AUTH_MODE", "disabled"), flush=True)
sys.stdin.read()  # should the tests be killed, this ends, and the nodes with it
"""


@dataclass
class Cluster:
    address: str
    head: psutil.Process
    second_node: psutil.Process
    environment: dict[str, str]

    def start(self, *arguments, program="shardflow", **options):
        """Run `shardflow` beside the cluster, in its namespace."""
        command = ["nsenter", "-n", "-t", self.head.pid, program, *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([*map(str, command)], env=self.environment, **pipes, **options)


def kill_tree(root):
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


@pytest.fixture(scope="module")
def ray_cluster():
    if not importlib.util.find_spec("ray"):
        pytest.skip("Ray is not installed")
    tools = all(map(shutil.which, ["unshare", "nsenter", "ip"]))
    if not tools or subprocess.run([*_ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("no network namespace can be made here")
    with tempfile.TemporaryDirectory(prefix="ray") as home:  # short, since it holds sockets
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | {
            "HOME": home,
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with psutil.Popen([*_ISOLATED, sys.executable, "-c", _NODES], env=environment, **pipes) as head:
            try:
                ready = next((line for line in head.stdout if line.startswith("ready")), None)
                assert ready, "the cluster did not start"
                _, address, raylet, environment["RAY_AUTH_MODE"] = ready.split()
                yield Cluster(address, head, psutil.Process(int(raylet)), environment)
            finally:
                kill_tree(head)
