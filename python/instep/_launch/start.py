"""Sets a job up from ``instep run``'s options."""

from __future__ import annotations

import argparse
import hashlib
import os
import sys
import tempfile
import uuid
from pathlib import Path

import torch
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing import api as processes
from torch.distributed.elastic.rendezvous import RendezvousParameters
from torch.distributed.launcher.api import LaunchConfig

from instep._checkpoints.folder import is_checkpoint
from instep._launch import agent, allocator, guardian, launch, own_ranks
from instep._launch.rendezvous import LOOPBACK, DynamicRendezvous, Rendezvous, StaticRendezvous
from instep._launch.verdict import DEFAULT_RESTARTS, Rules
from instep._recovery import progress

_MASTER_PORT = 29500  # torchrun's
_JOIN_SECONDS = 600.0
_INTERFACES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME")


def start(options: argparse.Namespace) -> int:
    """Returns the status to exit with."""
    is_alone = torchrun.parse_min_max_nnodes(options.nnodes)[1] == 1
    forgives = options.max_restarts is None
    if forgives:
        options.max_restarts = DEFAULT_RESTARTS * options.elastic
    node_rank = options.node_rank or 0
    _choose_endpoint(options, is_alone)
    options.node_rank = node_rank if options.rdzv_backend == "static" else 0
    if options.run_path:  # a process of its own does the same, and can be started warm
        options.run_path = options.no_python = options.module = False
    own_ranks.tell_workers(processes)
    with (
        launch.job_folder(
            options.grace_period, options.resume, _for_ranks(options, is_alone)
        ) as folder,
        guardian.guarding(folder, options.grace_period) as guard,
    ):
        private = Path(folder, "checkpoints")
        if options.elastic:
            os.environ[progress.PRIVATE_FOLDER] = str(private)
        config, program, arguments = torchrun.config_from_args(options)
        assert isinstance(program, str)
        rendezvous = _rendezvous(options, config)
        can_change_hosts = isinstance(rendezvous, DynamicRendezvous)
        limits = config.rdzv_configs
        launcher = agent.Launcher(
            rendezvous,
            agent.Options(
                Rules(options.elastic, options.max_restarts, forgives, can_change_hosts),
                options.grace_period,
                options.min_ranks or 1,
                node_rank,
                float(limits.get("join_timeout", limits.get("timeout", _JOIN_SECONDS))),
            ),
            folder,
            guard,
        )
        status = launcher.run(config, program, arguments)
        if status == 0:
            launch.report_success("instep run", folder, launcher.world_size > 1)
        else:
            _keep_checkpoints(private)
    return status


def _keep_checkpoints(private: Path) -> None:
    """Of the runs that named no folder. The job's own folder is about to be removed."""
    runs = [run for run in sorted(private.glob("*")) if any(map(is_checkpoint, run.rglob("*")))]
    if not runs:
        return
    kept = Path(tempfile.mkdtemp("", "instep-checkpoints-", private.parents[1]))
    for run in runs:
        agent.say(
            f"the script named no checkpoint folder. To resume, pass "
            f'checkpoint="{run.rename(kept / run.name)}" to its Run. Otherwise delete that folder.'
        )


def _choose_endpoint(options: argparse.Namespace, is_alone: bool) -> None:
    is_static = options.rdzv_backend == "static"
    names_none = not options.rdzv_endpoint and (options.master_port is None or not is_static)
    if options.standalone or (is_alone and names_none):
        options.rdzv_endpoint = f"{LOOPBACK}:{options.master_port or 0}"
        if options.rdzv_id == "none":
            options.rdzv_id = str(uuid.uuid4())
    elif is_static:
        port = _MASTER_PORT if options.master_port is None else options.master_port
        options.rdzv_endpoint = options.rdzv_endpoint or f"{options.master_addr}:{port}"
        if options.elastic and not is_alone:  # a static rendezvous cannot lose a host
            options.rdzv_backend = "c10d"
            if options.node_rank is not None:  # as there, host 0 keeps the store under any name
                is_host = f"is_host={int(options.node_rank == 0)}"
                options.rdzv_conf = ",".join(filter(None, [is_host, options.rdzv_conf]))


def _rendezvous(options: argparse.Namespace, config: LaunchConfig) -> Rendezvous:
    parameters = RendezvousParameters(
        config.rdzv_backend,
        config.rdzv_endpoint,
        config.run_id,
        config.min_nodes,
        config.max_nodes,
        config.local_addr,
        **config.rdzv_configs,
    )
    script = Path(options.training_script)
    identity = {"script": script.name, "--nnodes": f"{config.min_nodes}:{config.max_nodes}"}
    identity |= {"--role": config.role, "--elastic": "on" if options.elastic else "off"}
    if not (options.no_python or options.module) and script.is_file():
        identity["script's SHA-256"] = hashlib.sha256(script.read_bytes()).hexdigest()[:12]
    if config.max_nodes == 1:
        return Rendezvous(parameters, identity)
    if config.rdzv_backend == "static":
        return StaticRendezvous(parameters, identity)
    return DynamicRendezvous(parameters, identity, shrinks=options.elastic)


def _for_ranks(options: argparse.Namespace, is_alone: bool) -> dict[str, str]:
    defaults = dict.fromkeys(_INTERFACES, "lo") if is_alone and sys.platform == "linux" else {}
    if options.elastic:  # NCCL's own watchdog would end a survivor before it has saved
        defaults["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    # Beside an accelerator it gains little.
    is_tuned = not options.no_allocator_tuning and torch.accelerator.device_count() == 0
    settings = {name: value for name, value in defaults.items() if name not in os.environ}
    return settings | (allocator.additions_to(os.environ) if is_tuned else {})
