"""Runs a script as torchrun would, but in forks, which need not import torch again."""

import contextlib
import functools
import importlib
import multiprocessing
import multiprocessing.connection
import os
import pathlib
import re
import runpy
import sys
import tempfile

import torch
import torch.distributed as dist

from devices import register_simulator

_EXAMPLES = pathlib.Path(__file__).parents[3] / "examples"
_FORK = multiprocessing.get_context("fork")
_DEADLINE_SECONDS = 180


def _keep_store(pipe):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    pipe.send(store.port)
    multiprocessing.parent_process().join()


def _run(command, rank, size, port, folder, is_simulated):
    if is_simulated:
        register_simulator()
    start = torch.multiprocessing.start_processes
    torch.multiprocessing.spawn = functools.partial(start, start_method="fork")
    sys.argv = list(map(str, command))
    sys.path.insert(0, str(command[0].parent))
    os.chdir(folder)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.update(LOCAL_WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TP_SOCKET_IFNAME="lo")
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_RESTART_COUNT="0")
    with open(f"{folder}/{rank}", "w") as file, contextlib.redirect_stdout(file):
        runpy.run_path(sys.argv[0], run_name="__main__")
    assert not is_simulated or torch.sim.take_findings() == []


def output_of_example(name, *arguments, **options):
    for module in re.findall(r"^from (sklearn\S+)", (_EXAMPLES / name).read_text(), re.M):
        importlib.import_module(module)  # once, and not on each rank
    return output_of(_EXAMPLES / name, *arguments, **options)


def output_of(*command, size=2, printer=0, is_simulated=False):
    """What the rank ``printer`` prints. Every rank must succeed."""
    ours, theirs = _FORK.Pipe()
    keeper, ranks = _FORK.Process(target=_keep_store, args=(theirs,)), []
    with tempfile.TemporaryDirectory() as folder:
        keeper.start()
        try:
            assert ours.poll(_DEADLINE_SECONDS), "the store did not start"
            port = ours.recv()
            for rank in range(size):
                arguments = command, rank, size, port, folder, is_simulated
                ranks.append(_FORK.Process(target=_run, args=arguments))
                ranks[-1].start()
            running = {process.sentinel: process for process in ranks}
            while running:
                ended = multiprocessing.connection.wait(running, _DEADLINE_SECONDS)
                assert ended, "the script is still running"
                process = running.pop(ended[0])
                process.join()
                assert process.exitcode == 0, f"rank {ranks.index(process)} failed"
        finally:
            for process in (*ranks, keeper):
                process.kill()
                process.join()
        return pathlib.Path(folder, str(printer)).read_text()
