"""Hosts of the tests' own: network namespaces on one private link."""

import contextlib
import ctypes
import json
import os
import socket
import subprocess

_CLONE_NEWNET = 0x40000000
_CLONE_NEWNS_AND_UTS = 0x00020000 | 0x04000000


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
        os.environ.update(SIMULATOR_INTERFACE="link0")

    def enter_as_debian(self, host, folder):
        """The same, but with no interface chosen, and a host name that resolves to 127.0.1.1."""
        self.enter(host)
        assert ctypes.CDLL(None).unshare(_CLONE_NEWNS_AND_UTS) == 0
        lines = ["127.0.0.1 localhost", f"127.0.1.1 node{host}"]
        lines.append(f"10.77.0.{2 - host} node{1 - host}")
        (table := folder / f"hosts-{os.getpid()}").write_text("\n".join([*lines, ""]))
        _run("mount --make-rprivate /")
        _run(f"mount --bind {table} /etc/hosts")
        socket.sethostname(f"node{host}")
        del os.environ["GLOO_SOCKET_IFNAME"], os.environ["INSTEP_HOST"]

    def add_dead_end(self, name, is_silent):
        """Gives each host an interface that leads nowhere, and drops or refuses packets."""
        for number, host in enumerate(self.names):
            ip, own, other = f"ip -n {host}", f"10.78.0.{1 + number}", f"10.78.0.{2 - number}"
            _run(f"{ip} link add {name} type veth peer name end-of-{name}")
            _run(f"{ip} address add {own}/{24 if is_silent else 32} dev {name}")
            _run(f"{ip} link set {name} up")
            _run(f"{ip} link set end-of-{name} up")
            if is_silent:
                _run(f"{ip} neighbour add {other} dev {name} lladdr 2:0:0:0:0:1")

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
