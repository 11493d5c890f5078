"""Chooses the addresses for instep's own connections, when the group has no Gloo backend to copy.

Gloo by itself would listen on whatever the host's name resolves to. On Debian and Ubuntu that is
127.0.1.1, and a job that runs on NCCL has never had to care.
"""

from __future__ import annotations

import contextlib
import dataclasses
import ipaddress
import os
import socket
from collections.abc import Sequence

from torch._C import _distributed_c10d as c10d

from instep import _C

ADVICE = (
    "Set NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME, on every host, to an interface on which the "
    "hosts\ncan reach each other. They must accept TCP connections on any port."
)
_LOOPBACK = "127.0.0.1"
_NOT_PRIVATE_TO_HOST = "^docker,lo,virbr"


@dataclasses.dataclass(frozen=True)
class Offer:
    """Where one rank could listen."""

    host: str
    network: str  # equal for ranks that share a loopback interface
    addresses: Sequence[str]
    source: str  # completes "10.0.0.1, ..."
    is_configured: bool

    def describe(self) -> str:
        if not self.addresses:
            return f"host {self.host}, where no interface with an address is {self.source}"
        return f"host {self.host}, at {' and '.join(self.addresses)}, {self.source}"


def make_offer(host: str, network: str, store: c10d.Store | None) -> Offer:
    if names := os.environ.get("GLOO_SOCKET_IFNAME", "").strip():
        each = [_addresses_matching(f"={name}")[:1] for name in names.split(",") if name.strip()]
        found = [address for (address,) in each] if all(each) else []
        return Offer(host, network, found, f"named by GLOO_SOCKET_IFNAME={names}", True)
    if pattern := os.environ.get("NCCL_SOCKET_IFNAME", "").strip():
        found = _addresses_matching(pattern)[:1]
        return Offer(host, network, found, f"chosen by NCCL_SOCKET_IFNAME={pattern}", True)
    while isinstance(store, c10d.PrefixStore):
        store = store.underlying_store
    if isinstance(store, c10d.TCPStore) and (address := address_towards(store.host)):
        return Offer(host, network, [address], "which reaches the store", False)
    found = [*_addresses_matching(_NOT_PRIVATE_TO_HOST), _LOOPBACK]
    return Offer(host, network, found[:1], "on its first interface", False)


def revise(mine: Offer, offers: Sequence[Offer]) -> Offer:
    """This rank's offer, now that it knows where the others are."""
    if mine.is_configured:
        return mine
    remote = [offer for offer in offers if offer.network != mine.network]
    if not remote:
        return dataclasses.replace(mine, addresses=[_LOOPBACK], source="as all ranks are there")
    if not is_loopback(mine):
        return mine
    # The store is on this host, and its name resolves to the loopback interface here.
    for peer in remote:
        if not is_loopback(peer) and (address := address_towards(peer.addresses[0])):
            return dataclasses.replace(
                mine, addresses=[address], source=f"which reaches host {peer.host}"
            )
    return mine


def is_loopback(offer: Offer) -> bool:
    """Also if it has no address at all."""
    return not offer.addresses or any(ipaddress.ip_address(a).is_loopback for a in offer.addresses)


def matches_nccl_pattern(name: str, pattern: str) -> bool:
    """A list of prefixes, which "^" before it turns into exclusions, and "=" into whole names."""
    excludes, pattern = pattern.startswith("^"), pattern.removeprefix("^")
    is_exact, pattern = pattern.startswith("="), pattern.removeprefix("=")
    entries = [entry.strip().partition(":")[0] for entry in pattern.split(",") if entry.strip()]
    return excludes != (name in entries if is_exact else name.startswith(tuple(entries)))


def _addresses_matching(pattern: str) -> list[str]:
    """The best first: loopback last, and IPv4 before IPv6, link-local IPv6 least of all."""

    def place(address: str) -> tuple[bool, bool, int]:
        parsed = ipaddress.ip_address(address)
        return parsed.is_loopback, parsed.version == 6 and parsed.is_link_local, parsed.version

    interfaces = _C.list_interfaces()
    return sorted((a for name, a in interfaces if matches_nccl_pattern(name, pattern)), key=place)


def address_towards(host: str) -> str | None:
    """Connecting a datagram socket asks the routing table, and sends nothing."""
    with contextlib.suppress(OSError):
        for family, kind, _, _, target in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                return str(probe.getsockname()[0])
    return None
