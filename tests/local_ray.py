"""Ray nodes on this machine that reach nothing outside it, for tests and benchmarks."""

import os
import secrets
import subprocess
import tempfile
from contextlib import contextmanager
from unittest import mock

NAMESPACE = [
    "unshare",
    "--net",
    "--map-root-user",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]
ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, on Linux too: bind to loopback, and do not look for a route to 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "RAY_worker_niceness": "0",  # at Ray's 15, any other work on the machine starves the shards
    "HF_HUB_OFFLINE": "1",
}


def run_isolated(command, **options):
    """Run a program that starts Ray, in a network namespace of its own if one can be made."""
    try:
        can = subprocess.run([*NAMESPACE, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        can = False
    with tempfile.TemporaryDirectory(prefix="ray") as folder:
        own = {"RAY_TMPDIR": folder, "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        tests = os.path.dirname(__file__)  # workers import the tests' encoders
        paths = [tests, os.path.join(tests, "cluster"), os.environ.get("PYTHONPATH")]
        own["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        command = [*NAMESPACE, *command] if can else command
        return subprocess.run(command, env={**os.environ, **ENVIRONMENT, **own}, **options)


def is_isolated():
    """Whether `run_isolated` started this process. Ray reads its settings as it is imported."""
    return ENVIRONMENT.items() <= os.environ.items() and "RAY_AUTH_TOKEN" in os.environ


def node_options(**options):
    return {
        "node_ip_address": "127.0.0.1",
        "include_dashboard": False,
        "object_store_memory": 100 << 20,
        # With the count given, Ray does not look for TPUs, which leads to a metadata server.
        "resources": {"TPU": 0},
        **options,
    }


def add_node(cluster, **options):
    return cluster.add_node(**node_options(**options))


@contextmanager
def two_nodes():
    """Each has one CPU. The program is connected to them."""
    assert is_isolated(), "start this program with run_isolated"
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        # Even with the dashboard and usage reports off, this server probes for cloud metadata.
        with mock.patch("ray._private.node.Node.start_api_server"):
            quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
            add_node(cluster, no_monitor=True, _system_config=quick)
        add_node(cluster)
        ray.init(cluster.address, logging_level="ERROR")
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()
