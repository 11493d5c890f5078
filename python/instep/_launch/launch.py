"""What ``instep run`` and ``instep exec`` share: a job's environment, signals and report."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from instep._frameworks import install
from instep._launch import job, worker
from instep._launch.summary import summarize
from instep._logger import printable
from instep._recovery import progress

_NEVER_WRAPPED = """\
warning: several ranks ran, and none on this host wrapped a model.
Unless something else kept them in step, such as FSDP, each trained a separate copy.
  Hugging Face Trainer on a CPU needs use_cpu=True, and accelerate Accelerator(cpu=True).
  Lightning needs strategy="ddp", and devices equal to --nproc-per-node.
  A launch script must add to PYTHONPATH, not replace it, and not give Python -E, -I or -S."""


@contextlib.contextmanager
def job_folder(
    grace_period: float, resumes: bool, settings: Mapping[str, str], parent: str | None = None
) -> Iterator[str]:
    """Processes that start in this context inherit ``settings``, and are patched."""
    path = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    before = dict(os.environ)
    with tempfile.TemporaryDirectory(
        "", "instep-run-", parent, ignore_cleanup_errors=True
    ) as folder:
        os.environ.update(settings, PYTHONPATH=os.pathsep.join(filter(None, path)))
        os.environ.update({job.FOLDER: folder, progress.GRACE_SECONDS: str(grace_period)})
        os.environ[progress.RESUME] = "yes" * resumes
        try:
            yield folder
        finally:
            os.environ.clear()
            os.environ.update(before)


@contextlib.contextmanager
def handling_signals(
    numbers: Iterable[signal.Signals], handler: Callable[[int, object], None]
) -> Iterator[list[signal.Signals]]:
    """Yields those that it handles. What is ignored, as under nohup, stays so for the ranks."""
    wanted = [number for number in set(numbers) if signal.getsignal(number) != signal.SIG_IGN]
    with contextlib.ExitStack() as stack:
        for number in wanted:
            stack.callback(signal.signal, number, signal.signal(number, handler))
        yield wanted


def report_failure(command: str, folder: str, otherwise: str) -> None:
    summary = summarize(job.read(folder), command) or otherwise
    print(f"\n{printable(summary)}", file=sys.stderr)


def report_success(command: str, folder: str, had_several_ranks: bool) -> None:
    install.after_success(Path(folder))
    if had_several_ranks and os.path.isdir(folder) and not job.is_claimed(worker.WRAPPED, folder):
        print(f"{command}: {_NEVER_WRAPPED}", file=sys.stderr)
