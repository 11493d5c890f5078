"""torch's elastic agent, with instep's loop in place of its own."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from torch.distributed.elastic import multiprocessing as processes
from torch.distributed.elastic.agent.server import api as agents
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler
from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo, registry
from torch.distributed.launcher import api as launcher

from instep._launch import job, launch, warm
from instep._launch.hosts import NEW, EndpointLostError, Hosts, within
from instep._launch.ranks import Rank, Ranks
from instep._launch.rendezvous import RefusedError, Rendezvous
from instep._launch.summary import at_fault, describe_cause, summarize
from instep._launch.verdict import (
    MOST_FAILURES_AT_A_STEP,
    History,
    Rules,
    Verdict,
    may_restart,
    status_after_signal,
)
from instep._logger import printable
from instep._recovery import progress
from instep._recovery.progress import Progress
from instep._recovery.signals import exit_status

_NAME = "instep run"
_TICK_SECONDS = 0.01
_ELASTIC_SILENCE_SECONDS, _SILENCE_SECONDS = 5.0, 60.0
_CLOSING_SECONDS = 2.0


class Options(NamedTuple):
    rules: Rules
    grace_period: float
    min_ranks: int
    node_rank: int
    join_timeout: float


class _FailedError(Exception):
    """So that torch records the job as failed."""


def say(message: str) -> None:
    print(printable(f"{_NAME}: {message}"), file=sys.stderr, flush=True)


class Launcher:
    """``guard`` is told the ids of the ranks that are running."""

    def __init__(
        self,
        rendezvous: Rendezvous,
        options: Options,
        folder: str,
        guard: Callable[[Iterable[int]], None],
    ) -> None:
        self._rendezvous = rendezvous
        self._options = options
        self._folder = folder
        self._guard = guard
        self._silence = _ELASTIC_SILENCE_SECONDS if options.rules.is_elastic else _SILENCE_SECONDS
        self._history = History(os.urandom(8).hex())
        self._since = NEW  # this host's first attempt
        self._ranks: Ranks | None = None  # while they run
        self._last_ranks: list[Rank] = []
        self._signal = 0
        self._server: warm.Server | None = None
        self._status = 1
        self.world_size = 0

    def run(self, config: launcher.LaunchConfig, program: str, arguments: list[str]) -> int:
        """Returns the status to exit with."""
        names = getattr(config, "signals_to_handle", "SIGTERM,SIGINT,SIGHUP").split(",")
        numbers = [signal.Signals[name.strip()] for name in (*names, "SIGUSR1") if name.strip()]
        with contextlib.ExitStack() as stack:
            handled = stack.enter_context(launch.handling_signals(numbers, self._on_signal))
            config.signals_to_handle = ",".join(number.name for number in handled)
            if (
                self._options.rules.max_restarts
                and arguments[:1] == ["-u"]
                and sys.platform == "linux"
            ):
                self._server = warm.Server(program)
                stack.callback(self._server.close)
            stack.enter_context(self._extending_torch(config))
            with contextlib.suppress(_FailedError):
                launcher.launch_agent(config, program, arguments)
        return self._status

    def _on_signal(self, number: int, _: object) -> None:
        if self._ranks is not None:
            self._ranks.pass_on(number)
        if self._ranks is None or number != signal.SIGUSR1:
            self._signal = self._signal or number

    @contextlib.contextmanager
    def _extending_torch(self, config: launcher.LaunchConfig) -> Iterator[None]:
        """So that torch goes on handling each of torchrun's options itself."""
        this, start_cold = self, SubprocessHandler._popen

        class Agent(launcher.LocalElasticAgent):  # type: ignore[name-defined,misc]
            def _invoke_run(self, role: str = "") -> agents.RunResult:
                this._status = this._run_attempts(self)
                if this._status:
                    raise _FailedError
                ranks = (worker.global_rank for worker in self._worker_group.workers)
                return agents.RunResult(agents.WorkerState.SUCCEEDED, dict.fromkeys(ranks))

            def _assign_worker_ranks(self, *_: object) -> list[agents.Worker]:
                sizes, first = this._hosts.sizes, sum(this._hosts.sizes[: this._hosts.rank])
                ranks = enumerate(range(first, first + config.nproc_per_node))
                return [agents.Worker(n, rank, rank, sum(sizes), sum(sizes)) for n, rank in ranks]

        class Handler:
            """Passes on the round that the launcher has already joined."""

            use_agent_store = True

            def next_rendezvous(self) -> RendezvousInfo:
                hosts = this._hosts
                master = RendezvousStoreInfo(*hosts.master)
                return RendezvousInfo(hosts.store, hosts.rank, hosts.count, master)

            def get_run_id(self) -> str:
                return config.run_id

            def get_backend(self) -> str:
                return config.rdzv_backend

            def shutdown(self) -> None:
                pass

        def start(handler: Any, command: Any, environment: dict[str, str]) -> Any:
            environment[progress.FILE] = str(this._progress_file(handler.local_rank_id))
            environment[progress.JOB] = this._history.job
            environment[progress.FIRST_RANKS] = str(this._history.first_ranks)
            if this._server is not None and this._history.attempt > this._since:
                files = handler._stdout, handler._stderr
                if (process := this._server.start(command, environment, files)) is not None:
                    return process
            return start_cold(handler, command, environment)

        with (
            mock.patch.object(launcher, "LocalElasticAgent", Agent),
            mock.patch.object(launcher, "_get_addr_and_port", lambda _: (None, None)),
            mock.patch.object(registry, "get_rendezvous_handler", lambda _: Handler()),
            mock.patch.object(processes.api, "_terminate_process_handler", self._on_signal),
            mock.patch.object(SubprocessHandler, "_popen", start),
        ):
            yield

    def _progress_file(self, local_rank: int) -> Path:
        return Path(self._folder, f"progress {self._history.attempt} {local_rank}")

    def _run_attempts(self, agent: Any) -> int:
        while True:
            try:
                self._meet(agent._worker_group.spec.local_world_size)
            except Exception as error:
                if not self._signal:
                    say(
                        str(error)
                        if isinstance(error, RefusedError)
                        else self._describe_loss(error)
                    )
                    return 1
            if self._signal:
                return exit_status(self._signal)
            verdict = self._attempt(agent)
            self._history = verdict.history
            if verdict.status is not None:
                self._explain(verdict)
                return verdict.status
            cause = verdict.reason or describe_cause(job.read(self._folder))
            say(f"{cause}. Starting the ranks again.")

    def _meet(self, ranks: int) -> None:
        options, rendezvous = self._options, self._rendezvous

        def meet() -> Hosts:
            while True:
                hosts = Hosts(rendezvous, rendezvous.next(), self._silence)
                if hosts.greet(self._since, options.node_rank, ranks, self._history, patience):
                    break
                if not options.rules.can_change_hosts:
                    raise RefusedError(f"not all hosts came within {patience:g} s.")
            if hosts.has_no_old_host:
                raise RefusedError("every host that was in the job has been lost.")
            rendezvous.note_begun()
            return hosts

        patience = 2 * self._silence if options.rules.can_change_hosts else options.join_timeout
        self._hosts = within(options.join_timeout + patience, meet, lambda: self._signal)
        history, self.world_size = self._hosts.history, sum(self._hosts.sizes)
        self._history = history._replace(first_ranks=history.first_ranks or self.world_size)
        self._since = min(self._since, self._history.attempt)
        if self.world_size < options.min_ranks:
            left = "1 rank is" if self.world_size == 1 else f"{self.world_size} ranks are"
            raise RefusedError(f"only {left} left, and --min-ranks is {options.min_ranks}.")

    def _describe_loss(self, error: BaseException) -> str:
        cause = str(error.__cause__ or error).partition("\n")[0] or type(error).__name__
        return f"the hosts cannot meet at the endpoint {self._rendezvous.endpoint}: {cause}"

    def _attempt(self, agent: Any) -> Verdict:
        options, history, hosts = self._options, self._history, self._hosts
        ranks = self._start(agent)
        lost: EndpointLostError | None = None
        polled = 0.0
        interval = max(agent._worker_group.spec.monitor_interval, _TICK_SECONDS)
        try:
            while not ranks.poll():
                if lost is None and time.monotonic() - polled > min(interval, self._silence / 5):
                    polled = time.monotonic()
                    try:
                        news = hosts.poll(ranks.has_failed)
                    except EndpointLostError as error:
                        lost = error
                    if lost or news.has_failed or news.is_over:
                        ranks.end()
                    elif news.has_newcomer and options.rules.can_change_hosts:
                        ranks.ask_to_restart()
                time.sleep(_TICK_SECONDS)
        finally:
            self._ranks = None
            ranks.kill()
            self._guard([])
            agent._shutdown()
        report = ranks.report()
        deadline = time.monotonic() + options.grace_period
        try:
            verdict = (
                None
                if lost
                else hosts.settle(
                    report,
                    options.rules,
                    lambda: bool(self._signal) and time.monotonic() > deadline,
                )
            )
        except EndpointLostError as error:
            verdict, lost = None, error
        if verdict is not None:
            return verdict
        if number := report.signal or self._signal:
            return Verdict(status_after_signal([report], number), "", history)
        saved = f" Step {report.step} is saved here." * report.has_saved
        reason = f"the host of the endpoint {self._rendezvous.endpoint} was lost ({lost}).{saved}"
        return Verdict(1, reason, history)

    def _start(self, agent: Any) -> Ranks:
        history, group = self._history, agent._worker_group
        files = [Progress(self._progress_file(n)) for n in range(group.spec.local_world_size)]
        for file in files if history.repeats else ():
            file.suspect_run, file.suspect_step = history.run, history.step
        agent._remaining_restarts = group.spec.max_restarts - history.attempt
        agent._initialize_workers(group)
        handlers = agent._pcontext.subprocess_handlers
        self._last_ranks = [
            Rank(worker.global_rank, handlers[number].proc, files[number])
            for number, worker in enumerate(group.workers)
        ]
        self._guard(rank.process.pid for rank in self._last_ranks)
        rules = self._options.rules
        self._ranks = ranks = Ranks(
            self._last_ranks,
            history.attempt,
            self._options.grace_period,
            may_restart(rules, history),
            rules.is_elastic,
        )
        if self._signal:  # it came while they started
            ranks.pass_on(self._signal)
        return ranks

    def _explain(self, verdict: Verdict) -> None:
        with contextlib.suppress(Exception):
            within(_CLOSING_SECONDS, self._rendezvous.close)
        records = job.read(self._folder)
        if verdict.status == 1:
            summary = summarize(records, _NAME) or f"{_NAME}: the job failed on another host."
            print(f"\n{printable(summary)}", file=sys.stderr)
        if verdict.reason:
            say(verdict.reason)
        if verdict.history.repeats >= MOST_FAILURES_AT_A_STEP:
            for rank in self._last_ranks:
                samples, count = rank.progress.samples
                if count and rank.progress.is_in_step and rank.rank in at_fault(records):
                    more = f" and {count - len(samples)} more" * (count > len(samples))
                    step = verdict.history.step + 1
                    say(f"in step {step}, rank {rank.rank} had the samples {samples}{more}.")
