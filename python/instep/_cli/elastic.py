"""``instep run --elastic``: torchrun's options, for instep's own agent."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from collections.abc import Mapping

from torch.distributed import run as torchrun
from torch.distributed.elastic.rendezvous.utils import (
    _parse_rendezvous_config,
    parse_rendezvous_endpoint,
)

from instep._cli import job
from instep._cli.summary import summarize
from instep._elastic import agent
from instep._elastic.hosts import Hosts
from instep._logger import printable

_DEFAULT_PORT = 29400  # torchrun's
_UNSUPPORTED = ("run_path", "log_dir", "redirects", "tee", "local_ranks_filter")


def check(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    """Exits if they are wrong."""
    for name in _UNSUPPORTED:
        if getattr(options, name) != parser.get_default(name):
            parser.error(f"--{name.replace('_', '-')} cannot go with --elastic.")
    if options.rdzv_backend not in ("static", "c10d"):
        parser.error(f"--elastic cannot meet through --rdzv-backend {options.rdzv_backend}.")
    most_hosts = torchrun.parse_min_max_nnodes(options.nnodes)[1]
    most = most_hosts * torchrun.determine_local_world_size(options.nproc_per_node)
    if options.min_ranks < 1 or (most_hosts == 1 and options.min_ranks > most):
        parser.error(f"--min-ranks is {options.min_ranks}, and the job has {most} ranks.")
    try:
        _endpoint(options)
    except ValueError as error:
        parser.error(f"--rdzv-endpoint: {error}")


def _endpoint(options: argparse.Namespace) -> tuple[str, int] | None:
    if options.standalone:
        return None
    if options.rdzv_endpoint:
        host, port = parse_rendezvous_endpoint(options.rdzv_endpoint, _DEFAULT_PORT)
        return (host, port) if port else None
    if torchrun.parse_min_max_nnodes(options.nnodes)[1] == 1:
        return None
    return options.master_addr, options.master_port or 29500


def main(options: argparse.Namespace, folder: str) -> int:
    processes = torchrun.determine_local_world_size(options.nproc_per_node)
    command = [options.training_script, *options.training_script_args]
    if not options.no_python:
        python = os.environ.get("PYTHON_EXEC", sys.executable)
        command = [python, "-u", *["-m"] * options.module, *command]
    defaults = {"OMP_NUM_THREADS": "1"} if processes > 1 else {}
    # NCCL's own watchdog would end a survivor's process.
    fixed = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCHELASTIC_RUN_ID": options.rdzv_id}

    def start(variables: Mapping[str, str]) -> subprocess.Popen[bytes]:
        environment = {**defaults, **os.environ, **fixed, **variables}
        if attempt := job.attempt_in(environment):
            # A replacement begins as rank 0 of one, and would greet and trace as such.
            job.is_first_to(f"greet attempt {attempt}")
            environment.pop("INSTEP_TRACE", None)
        return subprocess.Popen(command, env=environment, start_new_session=True)

    fewest_hosts, most_hosts = torchrun.parse_min_max_nnodes(options.nnodes)
    timeout = _parse_rendezvous_config(options.rdzv_conf).get("join_timeout")
    limits = agent.Options(
        processes,
        fewest_hosts,
        most_hosts,
        options.min_ranks,
        options.max_restarts,
        options.grace_period,
        float(timeout or agent.Options.join_timeout),
    )
    hosts = Hosts(_endpoint(options), options.local_addr, options.rdzv_id, options.node_rank)
    status, reason = agent.Agent(limits, hosts, start).run()
    if status == 1 and "no rank is left" in reason:
        reason += f"\n{summarize(job.read(folder), 'instep run')}".rstrip()
    if status:
        agent.say(printable(reason))
    return status
