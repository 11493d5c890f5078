"""``instep run``: torchrun, with every process of the job patched as it imports torch."""

from __future__ import annotations

import argparse
import os
import shutil
import signal
from collections.abc import Sequence

from instep._cli.options import add_shared
from instep._recovery.progress import DEFAULT_GRACE_SECONDS

_OPT_OUT = "--no-allocator-tuning"
_USAGE = "instep run [its options] [torchrun's options] SCRIPT [its arguments]"
_HELP = f"""\
usage: {_USAGE}

Launch a script as torchrun does, with instep's DistributedDataParallel in place of torch's.

  instep run --standalone --nproc-per-node 2 train.py --epochs 3

options:
  --elastic              when a rank or a host is lost, save, and start again on the hosts that
                         are left. Trainer, Lightning and instep.Run resume.
  --resume               Trainer and Lightning go on from an earlier launch's newest checkpoint,
                         or start afresh if there is none
  --min-ranks N          with --elastic: stop if fewer ranks are left (1)
  --grace-period SECONDS
                         how long ranks have to save and exit, after a failure or SIGTERM (30)
  {_OPT_OUT}  leave torch's allocator alone. On a host with no accelerator, ranks
                         reuse the memory of large tensors, which is faster.

All other options are torchrun's. `torchrun --help` lists them; the usual ones are:
  --standalone           one host, on a free port
  --nproc-per-node N     ranks on this host
  --nnodes N             hosts
  --rdzv-backend c10d --rdzv-endpoint HOST:PORT
                         where the hosts meet
  --max-restarts N       start the job again after a failure, up to N times (0). With --elastic,
                         the default is 10 times in a row with no new step between them.
  -m                     SCRIPT is a module"""


def main(arguments: Sequence[str]) -> int:
    if arguments and arguments[0] in ("-h", "--help"):
        print(_HELP)
        return 0
    # Only now, so that the help does not wait for torch.
    from instep._launch.start import start

    return start(_parse(arguments))


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    """Exits if they are wrong."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

    parser = torchrun.get_args_parser()
    parser.prog, parser.usage = "instep run", _USAGE
    parser.add_argument(_OPT_OUT, action="store_true", help="leave torch's allocator alone")
    parser.add_argument("--elastic", action="store_true", help="start again after a loss")
    parser.add_argument("--min-ranks", type=int, help="with --elastic, the fewest that go on")
    add_shared(parser)
    parser.set_defaults(max_restarts=os.environ.get("PET_MAX_RESTARTS"), grace_period=None)
    # Older torches default to one port, which two jobs on a host could not share.
    parser.set_defaults(master_port=os.environ.get("PET_MASTER_PORT"))
    parser.set_defaults(node_rank=os.environ.get("PET_NODE_RANK"))  # None if it is not given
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
    if options.standalone and most_hosts > 1:
        parser.error("--standalone is for one host, so it cannot go with this --nnodes.")
    try:
        parse_rendezvous_endpoint(options.rdzv_endpoint, 0)
    except ValueError as error:
        parser.error(f"--rdzv-endpoint: {error}")
    if options.min_ranks is not None:
        if not options.elastic:
            parser.error("--min-ranks needs --elastic.")
        if options.min_ranks < 1 or (most_hosts == 1 and options.min_ranks > ranks_here):
            most = most_hosts * ranks_here
            parser.error(f"--min-ranks is {options.min_ranks}, and the job has {most} ranks.")
    if options.max_restarts is not None and options.max_restarts < 0:
        parser.error("--max-restarts must not be negative.")
    for name in filter(None, getattr(options, "signals_to_handle", "").split(",")):
        if name.strip() not in signal.Signals.__members__:
            parser.error(f"--signals-to-handle: there is no signal called {name}.")
    shutdown_timeout = getattr(options, "shutdown_timeout", None)
    if options.grace_period is None:
        options.grace_period = (
            DEFAULT_GRACE_SECONDS if shutdown_timeout is None else shutdown_timeout
        )
    elif shutdown_timeout not in (None, options.grace_period):
        parser.error("--shutdown-timeout is another name for --grace-period. Give one of them.")
    script = options.training_script
    if options.no_python and not options.run_path:
        if options.module:
            parser.error("-m needs Python, so it cannot go with --no-python.")
        if shutil.which(script) is None:
            parser.error(f"there is no program called {script}, or it is not executable.")
    elif not options.module and not os.path.exists(script):
        parser.error(f"there is no script at {script}.")
    return options
