"""``instep run``: torchrun, with every process of the job patched as it imports torch."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
from collections.abc import Sequence

from instep._cli import allocator
from instep._cli.options import add_grace_period

_OPT_OUT = "--no-allocator-tuning"
_NEW_STORE = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"
_REPLACEMENTS = 10
_USAGE = "instep run [its options] [torchrun's options] SCRIPT [its arguments]"
_HELP = f"""\
usage: {_USAGE}

Launch a script as torchrun does, with instep's DistributedDataParallel in place of torch's.

  instep run --standalone --nproc-per-node 2 train.py --epochs 3

options:
  --elastic              go on without a rank that is lost, and replace it. The script trains in
                         an instep.Run, after init_process_group("instep").
  --min-ranks N          with --elastic: save and stop if fewer ranks are left (1)
  --grace-period SECONDS
                         how long the other ranks have to save and exit once one has failed (30)
  {_OPT_OUT}  leave glibc's allocator alone. On a host with no accelerator it is
                         told to keep freed memory, which is faster and takes a little more.

All other options are torchrun's. `torchrun --help` lists them; the usual ones are:
  --standalone           one host, on a free port
  --nproc-per-node N     ranks on this host
  --nnodes N             hosts
  --rdzv-backend c10d --rdzv-endpoint HOST:PORT
                         where the hosts meet
  --max-restarts N       start the job again after a failure, up to N times (0). With --elastic:
                         replace up to N ranks on this host ({_REPLACEMENTS}).
  -m                     SCRIPT is a module"""


def main(arguments: Sequence[str]) -> int:
    if arguments and arguments[0] in ("-h", "--help"):
        print(_HELP)
        return 0
    # Only now, so that the help does not wait for torch.
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, record

    from instep._cli import launch, worker

    options, ranks = _parse(arguments)
    if options.elastic:
        from instep._cli import elastic

        with launch.job_folder(options.grace_period, _for_workers(options)) as folder:
            return elastic.main(options, folder)
    worker.extend_launchers(
        lambda name, extend: extend(sys.modules[name]) if name in sys.modules else None
    )
    settings = {**_for_workers(options), **_arrange_restarts(options)}
    with launch.job_folder(options.grace_period, settings) as folder:
        try:
            record(torchrun.run)(options)
        except ChildFailedError as error:
            launch.report_failure("instep run", folder, otherwise=str(error))
            return 1
        except SignalException as error:
            return 128 + error.sigval
        launch.report_success("instep run", folder, ranks > 1)
    return 0


def _parse(arguments: Sequence[str]) -> tuple[argparse.Namespace, int]:
    """The options, and the fewest ranks that they allow. Exits if they are wrong."""
    from torch.distributed import run as torchrun

    parser = torchrun.get_args_parser()
    parser.prog, parser.usage = "instep run", _USAGE
    parser.add_argument(_OPT_OUT, action="store_true", help="leave glibc's allocator alone")
    parser.add_argument("--elastic", action="store_true", help="go on without a lost rank")
    parser.add_argument("--min-ranks", type=int, help="with --elastic, the fewest that go on")
    add_grace_period(parser)
    parser.set_defaults(max_restarts=os.environ.get("PET_MAX_RESTARTS"))
    if not arguments:
        parser.error("name the script to run.")
    options = parser.parse_args(arguments)
    try:
        hosts, most_hosts = torchrun.parse_min_max_nnodes(options.nnodes)
    except (RuntimeError, ValueError):
        hosts = most_hosts = 0
    if not 0 < hosts <= most_hosts:
        parser.error(f"--nnodes is {options.nnodes!r}. Use a positive number, or MIN:MAX.")
    try:
        ranks_here = torchrun.determine_local_world_size(options.nproc_per_node)
    except ValueError as error:
        parser.error(f"--nproc-per-node: {error}")
    if ranks_here < 1:
        parser.error(f"--nproc-per-node is {options.nproc_per_node!r}, which gives no ranks.")
    if options.max_restarts is None:
        options.max_restarts = _REPLACEMENTS if options.elastic else 0
    if options.elastic:
        from instep._cli import elastic

        options.min_ranks = 1 if options.min_ranks is None else options.min_ranks
        elastic.check(parser, options)
    elif options.min_ranks is not None:
        parser.error("--min-ranks needs --elastic.")
    if options.max_restarts < 0:
        parser.error("--max-restarts must not be negative.")
    script = options.training_script
    if options.no_python and not options.run_path:
        if options.module:
            parser.error("-m needs Python, so it cannot go with --no-python.")
        if shutil.which(script) is None:
            parser.error(f"there is no program called {script}, or it is not executable.")
    elif not options.module and not os.path.exists(script):
        parser.error(f"there is no script at {script}.")
    # It matters only with --run-path. A fork would miss the settings, which are read at start-up.
    options.start_method = "spawn"
    return options, hosts * ranks_here


def _for_workers(options: argparse.Namespace) -> dict[str, str]:
    import torch

    # Beside an accelerator it gains little, and a rank that loads on the CPU stays at its peak.
    is_tuned = not options.no_allocator_tuning and torch.accelerator.device_count() == 0
    return allocator.additions_to(os.environ) if is_tuned else {}


def _arrange_restarts(options: argparse.Namespace) -> dict[str, str]:
    """Gives each attempt a store of its own, by changing the options and returning settings.

    In the store that torchrun would reuse, a new rank may find a dead peer's address, and then
    ``init_process_group`` fails or hangs. A static rendezvous has no way to change stores.
    """
    from torch.distributed.run import parse_min_max_nnodes

    hosts, most_hosts = parse_min_max_nnodes(options.nnodes)
    if not options.max_restarts and hosts == most_hosts:
        return {}
    if options.rdzv_backend == "static" and most_hosts == 1 and not options.standalone:
        options.standalone = True
        options.local_addr = options.local_addr or options.master_addr
    return {} if _NEW_STORE in os.environ else {_NEW_STORE: "1"}
