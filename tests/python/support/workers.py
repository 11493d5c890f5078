"""Runs functions on worker0 of a real RPC world, which many tests can share."""

import contextlib
import multiprocessing
import os
import tempfile
import traceback

import pytest
import torch
from torch.distributed import rpc

_FORK = multiprocessing.get_context("fork")
_DEADLINE_SECONDS = 120


class World:
    """Forked workers named "worker0" and so on. They are killed at the end, not shut down."""

    def __init__(self, size):
        self._folder = tempfile.TemporaryDirectory()
        self._pipe, theirs = _FORK.Pipe()
        self._processes = [
            _FORK.Process(target=self._work, args=(rank, size, theirs), daemon=True)
            for rank in range(size)
        ]
        for process in self._processes:
            process.start()
        theirs.close()
        self.is_broken = False

    def _work(self, rank, size, pipe):
        self._pipe.close()
        os.environ["TP_SOCKET_IFNAME"] = "lo"
        # The default transport spins, which would starve the tests that run beside these.
        options = rpc.TensorPipeRpcBackendOptions(
            init_method=f"file://{self._folder.name}/store", _transports=["uv"], _channels=["basic"]
        )
        rpc.init_rpc(f"worker{rank}", rank=rank, world_size=size, rpc_backend_options=options)
        if rank > 0:
            pipe.close()
            multiprocessing.parent_process().join()
        with contextlib.suppress(EOFError, OSError):
            while True:
                function, arguments = pipe.recv()
                try:
                    torch.manual_seed(0)
                    function(**arguments)
                    pipe.send(None)
                except BaseException:
                    pipe.send(traceback.format_exc())
        os._exit(0)

    def run(self, function, **arguments):
        self.is_broken = True
        self._pipe.send((function, arguments))
        if not self._pipe.poll(_DEADLINE_SECONDS):
            pytest.fail("worker0 is still running", pytrace=False)
        if problem := self._pipe.recv():
            pytest.fail(problem, pytrace=False)
        self.is_broken = False

    def close(self):
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        self._pipe.close()
        self._folder.cleanup()
