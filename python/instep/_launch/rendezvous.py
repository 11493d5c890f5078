"""Where a job's launchers meet: on one host nowhere, and on several through torch's rendezvous."""

from __future__ import annotations

import dataclasses
import datetime
import json
import os
import socket
import time
import types
from typing import Any, NamedTuple

from torch._C import _distributed_c10d as c10d
from torch.distributed.elastic.rendezvous import RendezvousParameters, dynamic_rendezvous
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from instep import _unpickle
from instep._comm.addresses import address_towards
from instep._waiting import poll

LOOPBACK = "127.0.0.1"
_DEFAULT_PORT = 29400  # torchrun's
_IDENTITY = "instep/identity"
_ASKING = datetime.timedelta(seconds=2)
_POLL_SECONDS = 0.1
_HEARTBEATS_SECONDS = 2.5  # in which every live host sends one


class RefusedError(Exception):
    """This launcher cannot be part of the job that it has found."""


class Place(NamedTuple):
    """In one round of the rendezvous."""

    store: c10d.Store  # for this round alone
    host: int
    hosts: int


class Rendezvous:
    """For one host. ``identity`` is equal on the launchers of one job."""

    address = LOOPBACK  # at which other hosts reach this one
    is_local = True

    def __init__(self, parameters: RendezvousParameters, identity: dict[str, str]) -> None:
        self._parameters = parameters
        self._identity = {**identity, "--rdzv-id": parameters.run_id}
        self.endpoint = parameters.endpoint
        self._first: c10d.TCPStore | None = None

    def next(self) -> Place:
        return Place(c10d.HashStore(), 0, 1)

    def store_for_ranks(self) -> c10d.TCPStore:
        """A new one for each attempt, since in an old one a rank may find a dead peer's address."""
        if self._first is not None:
            return _store_on_loopback(0)
        port = parse_rendezvous_endpoint(self.endpoint, _DEFAULT_PORT)[1]
        try:
            self._first = _store_on_loopback(port)
        except OSError as error:
            theirs = _identity_at(port)
            if theirs.get("--rdzv-id", self._parameters.run_id) == self._parameters.run_id:
                user = f"a job that runs {theirs['script']}" if theirs else "another program"
                raise RefusedError(
                    f"port {port} is in use by {user}, and --nnodes is 1, so this launcher "
                    "belongs to another job. Use --standalone, or another port."
                ) from error
            self._first = _store_on_loopback(0)
        self._first.set(_IDENTITY, json.dumps(self._identity))
        return self._first

    def note_begun(self) -> None:
        """The ranks of the first attempt are about to start."""

    def has_begun(self) -> bool:
        return False

    def has_newcomer(self) -> bool:
        return False

    def is_superseded(self) -> bool:
        """Whether hosts have met again without this one."""
        return False

    def close(self) -> None:
        """The job is over, for all hosts."""


def _store_on_loopback(port: int) -> c10d.TCPStore:
    """By itself, a TCPStore listens on every interface."""
    listener = socket.create_server((LOOPBACK, port), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    return c10d.TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def _identity_at(port: int) -> dict[str, str]:
    try:
        return dict(json.loads(c10d.TCPStore(LOOPBACK, port, timeout=_ASKING).get(_IDENTITY)))
    except (RuntimeError, ValueError):
        return {}


class _SeveralHosts(Rendezvous):
    is_local = False
    _handler: Any = None
    _holder: Any = None  # of a dynamic rendezvous's state

    def store_for_ranks(self) -> c10d.TCPStore:
        return c10d.TCPStore(self.address, 0, is_master=True, wait_for_workers=False)

    def _require_same_job(self, store: c10d.Store) -> None:
        if store.add(f"{_IDENTITY}/readers", 1) == 1:
            store.set(_IDENTITY, json.dumps(self._identity))
        theirs = json.loads(store.get(_IDENTITY))
        for name, mine in self._identity.items():
            if theirs.get(name) != mine:
                raise RefusedError(
                    f"another job meets at {self.endpoint}: its {name} is {theirs.get(name)}, and "
                    f"this launcher's is {mine}. Give each job a port or an --rdzv-id of its own."
                )


class StaticRendezvous(_SeveralHosts):
    """The same hosts in every attempt, each with its --node-rank."""

    def __init__(self, parameters: RendezvousParameters, identity: dict[str, str]) -> None:
        super().__init__(parameters, identity)
        self.address = parse_rendezvous_endpoint(self.endpoint, _DEFAULT_PORT)[0]
        self._round = 0

    def next(self) -> Place:
        index, hosts = int(self._parameters.config["rank"]), self._parameters.max_nodes
        if self._handler is None:
            if not 0 <= index < hosts:
                raise RefusedError(f"--node-rank is {index}, and --nnodes is {hosts}.")
            self._handler = get_rendezvous_handler(self._parameters)
            self._handler.next_rendezvous()
            self._require_same_job(self._handler._store)
            if self._handler._store.add(f"instep/host/{index}", 1) > 1:
                raise RefusedError(
                    f"the job at {self.endpoint} already has its host with --node-rank {index}."
                )
        self._round += 1
        return Place(c10d.PrefixStore(f"instep/{self._round}", self._handler._store), index, hosts)

    def store_for_ranks(self) -> c10d.TCPStore:
        """The first is at --master-port, which may be the only port that is open."""
        return self._handler._store if self._round == 1 else super().store_for_ranks()


class DynamicRendezvous(_SeveralHosts):
    """Hosts come and go. If it ``shrinks``, a job that has begun needs no more than one."""

    def __init__(
        self, parameters: RendezvousParameters, identity: dict[str, str], shrinks: bool
    ) -> None:
        super().__init__(parameters, identity)
        self._shrinks = shrinks
        defaults = {"keep_alive_interval": 1, "keep_alive_max_attempt": 5 if shrinks else 60}
        defaults |= {"last_call_timeout": 3} if shrinks else {}
        parameters.config = defaults | parameters.config
        module: Any = dynamic_rendezvous
        module._delay = lambda seconds: time.sleep(_POLL_SECONDS)
        module.pickle = types.SimpleNamespace(**vars(module.pickle) | {"loads": _load_state})

    def _connect(self) -> None:
        parameters = self._parameters
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        self._handler = get_rendezvous_handler(parameters)
        self.address = parameters.local_addr or _address_towards(self.endpoint)
        # Another backend, such as the first etcd one, keeps its state to itself.
        self._holder = getattr(self._handler, "_state_holder", None)
        if self._holder is not None:
            self._holder._cache_duration = 0
            self._job_store = c10d.PrefixStore(parameters.run_id, self._handler._store)
            self._require_same_job(self._job_store)
            self._require_room()

    def _require_room(self) -> None:
        """A host that has just been lost is still listed, but sends no heartbeat."""
        self._holder.sync()
        before, most = dict(self._holder.state.last_heartbeats), self._parameters.max_nodes

        def has_room() -> bool:
            self._holder.sync()
            if len((state := self._holder.state).participants) < most:
                return True
            if all(state.last_heartbeats.get(n) != before.get(n) for n in state.participants):
                raise RefusedError(
                    f"the job at {self.endpoint} already has the {most} hosts that --nnodes allows."
                )
            return False

        poll(has_room, _HEARTBEATS_SECONDS)

    def next(self) -> Place:
        if self._handler is None:
            self._connect()
        if self._shrinks and self.has_begun():
            settings = dataclasses.replace(self._handler._settings, min_nodes=1)
            for holder in (self._handler, self._holder, self._handler._op_executor):
                holder._settings = settings
        info = self._handler.next_rendezvous()
        self._round = self._holder and self._holder.state.round
        return Place(info.store, info.rank, info.world_size)

    def note_begun(self) -> None:
        if self._holder is not None:
            self._job_store.add("instep/begun", 1)

    def has_begun(self) -> bool:
        return self._holder is not None and self._job_store.add("instep/begun", 0) > 0

    def has_newcomer(self) -> bool:
        return bool(self._handler.num_nodes_waiting())

    def is_superseded(self) -> bool:
        return self._holder is not None and self._holder.state.round != self._round

    def close(self) -> None:
        if self._handler is not None:
            self._handler.shutdown()


def _load_state(data: bytes) -> Any:
    classes = dynamic_rendezvous._RendezvousState, dynamic_rendezvous._NodeDesc
    return _unpickle.loads(data, lambda: classes)


def _address_towards(endpoint: str) -> str:
    """This host's, on the network through which it reaches the endpoint. Nothing is sent."""
    host = parse_rendezvous_endpoint(endpoint, _DEFAULT_PORT)[0]
    address = address_towards(host) or host
    # A host's own name often stands for loopback. The others know it as they know the endpoint.
    return host if address.startswith("127.") or address == "::1" else address
