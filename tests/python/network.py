"""Hosts of the tests' own: network namespaces on one private link."""

import contextlib
import ctypes
import json
import os
import subprocess

_CLONE_NEWNET = 0x40000000


def _run(command):
    subprocess.run(command.split(), check=True, capture_output=True)


class Hosts:
    """Two hosts, each with an interface called ``link0``."""

    def __init__(self):
        self.names = [f"instep-{os.getpid()}-{host}" for host in range(2)]

    def enter(self, host):
        """Moves the calling process there."""
        with open(f"/run/netns/{self.names[host]}") as file:
            assert ctypes.CDLL(None).setns(file.fileno(), _CLONE_NEWNET) == 0
        os.environ.update(GLOO_SOCKET_IFNAME="link0", INSTEP_HOST=f"node{host}")

    def bytes_sent(self, host):
        command = ["ip", "-json", "-stats", "-n", self.names[host], "link", "show", "link0"]
        return json.loads(subprocess.check_output(command))[0]["stats64"]["tx"]["bytes"]

    def set_link(self, state):
        _run(f"ip -n {self.names[1]} link set link0 {state}")


@contextlib.contextmanager
def two_hosts():
    """Gives None if this process may not make namespaces."""
    hosts = Hosts()
    with contextlib.ExitStack() as stack:
        try:
            for name in hosts.names:
                _run(f"ip netns add {name}")
                stack.callback(_run, f"ip netns delete {name}")
            first, second = hosts.names
            _run(f"ip -n {first} link add link0 type veth peer name link0 netns {second}")
            for number, name in enumerate(hosts.names):
                _run(f"ip -n {name} address add 10.77.0.{number + 1}/24 dev link0")
                _run(f"ip -n {name} link set link0 up")
                _run(f"ip -n {name} link set lo up")
        except (OSError, subprocess.CalledProcessError):
            hosts = None
        yield hosts
