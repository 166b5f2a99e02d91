"""Ray nodes in Linux network namespaces, on a bridge that has no route out.

The calling process is on node 0, the head. Each node's cable is a pair of TAP devices, and a relay
process copies frames between them. The relay makes the delay, as not every kernel has netem.
"""

import fcntl
import multiprocessing
import os
import select
import signal
import struct
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

import ray
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.cluster_utils import Cluster

from tests import local_ray

# Namespaces, their names and their processes all end with the program that this starts.
SANDBOX = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c"]
SANDBOX += ['mount -t tmpfs none /run && ip link set lo up && "$@"; exit', "-"]
TUNSETIFF, IFF_TAP, IFF_NO_PI = 0x400454CA, 0x0002, 0x1000
MTU = 9000


def address(node: int) -> str:
    return f"10.0.0.{node + 1}"


class Network:
    """Use it only in a program that was started through `SANDBOX`."""

    def __init__(self, size: int) -> None:
        assert local_ray.is_isolated(), "start this program with run_isolated"
        assert not ip("route"), "this network namespace has a route out"
        self._size = size
        self.delay = multiprocessing.RawValue("d", 0)  # seconds, from any node to any other
        ip("netns add switch")
        ip("-n switch link add bridge0 type bridge")
        ip("-n switch link set bridge0 up")
        cables = [self._connect(node) for node in range(size)]
        context = multiprocessing.get_context("fork")
        context.Process(target=_relay, args=(cables, self.delay), daemon=True).start()

    @contextmanager
    def running_ray(self) -> Iterator[None]:
        """Start all nodes, and connect this program to the head."""
        cluster, own = Cluster(), address(0)
        try:
            # Even with the dashboard and usage reports off, this server probes for cloud metadata.
            with mock.patch("ray._private.node.Node.start_api_server"):
                local_ray.add_node(cluster, node_ip_address=own, no_monitor=True)
            self._gcs = cluster.address
            ray.init(self._gcs, _node_ip_address=own, logging_level="ERROR", log_to_driver=False)
            for node in range(1, self._size):
                self.start_node(node)
            yield
        finally:
            ray.shutdown()
            cluster.shutdown()

    def start_node(self, node: int) -> None:
        command = [sys.executable, "-m", __name__, self._gcs, address(node)]
        subprocess.Popen(["ip", "netns", "exec", f"node{node}", *command])
        while not self.is_alive(node):
            time.sleep(0.5)

    def is_alive(self, node: int) -> bool:
        """As far as Ray knows."""
        return any(n["Alive"] and n["NodeManagerAddress"] == address(node) for n in ray.nodes())

    def unplug(self, node: int) -> None:
        """Frames to and from it are dropped, and neither side is told."""
        ip(f"-n switch link set port{node} nomaster")

    def plug(self, node: int) -> None:
        ip(f"-n switch link set port{node} master bridge0")

    def kill(self, node: int) -> None:
        """As a power cut would: its connections are not even closed."""
        self.unplug(node)
        while pids := ip(f"netns pids node{node}").split():
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)

    def _connect(self, node: int) -> tuple[int, int]:
        cable = _tap(f"eth{node}"), _tap(f"port{node}")
        inside = f"-n node{node}" if node else ""
        if node:
            ip(f"netns add node{node}")
            ip(f"link set eth{node} netns node{node}")
        ip(f"{inside} address add {address(node)}/24 dev eth{node}")
        ip(f"{inside} link set eth{node} mtu {MTU} up")
        ip(f"{inside} link set lo up")
        # As behind a router: a failed ARP request must not tell TCP that a node is unreachable.
        ip(f"{inside} ntable change name arp_cache dev eth{node} base_reachable 3600000")
        ip(f"link set port{node} netns switch")
        ip(f"-n switch link set port{node} mtu {MTU} master bridge0 up")
        return cable


def ip(arguments: str) -> str:
    return subprocess.check_output(["ip", *arguments.split()], text=True)


def _tap(name: str) -> int:
    file = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(file, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TAP | IFF_NO_PI))
    return file


def _relay(cables: Sequence[tuple[int, int]], delay: Any) -> None:
    """A frame is delayed once, on its way from its node to the bridge."""
    to_bridge, to_node = dict(cables), {port: card for card, port in cables}
    waiting: deque[tuple[float, int, bytes]] = deque()
    while True:
        timeout = max(0, waiting[0][0] - time.monotonic()) if waiting else None
        for file in select.select([*to_bridge, *to_node], [], [], timeout)[0]:
            frame = os.read(file, 2 * MTU)
            if file in to_node:
                os.write(to_node[file], frame)
            else:
                waiting.append((time.monotonic() + delay.value, to_bridge[file], frame))
        while waiting and waiting[0][0] <= time.monotonic():
            os.write(*waiting.popleft()[1:])


def _run_node(gcs_address: str, own_address: str) -> None:
    options = local_ray.node_options(node_ip_address=own_address, gcs_address=gcs_address)
    node = Node(RayParams(num_cpus=1, num_gpus=0, include_log_monitor=False, **options))
    # Workers exit when their raylet is gone, and take one that is not reaped for alive.
    node.all_processes["raylet"][0].process.wait()


if __name__ == "__main__":
    _run_node(*sys.argv[1:])
