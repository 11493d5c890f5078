"""On a group that is NCCL alone, nothing hangs in silence, and messages promise what is true."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import instep
from devices import ACCELERATORS, case, synchronize
from oracle import check, check_steps, events, mlp, ordinary, wrap
from ranks import die, flag, launch, meet, on_accelerators, on_simulator

every_accelerator = pytest.mark.parametrize("kind", [case(k, kind=k) for k in ACCELERATORS])


@every_accelerator
@pytest.mark.parametrize(
    ("absent", "call"),
    [(0, wrap), (2, wrap), (1, lambda model: instep.verify_params_across_processes(None, model))],
)
def test_a_rank_that_never_comes_is_named(kind, absent, call):
    has_raised = [flag() for _ in range(3)]

    def run(rank):
        if rank == absent:
            return [raised.wait() for r, raised in enumerate(has_raised) if r != absent]
        with pytest.raises(instep.PeerLostError, match=f"^rank {absent} did not take part"):
            call(mlp())
        return has_raised[rank].set()

    launch(run, 3, kind, timeout=1.5)


@on_accelerators(3)
def test_keys_from_before_a_restart_mislead_nobody(rank):
    def gather(value):
        with instep._comm.check_in.StoreCheckIn(
            dist.group.WORLD, "a test", instep.Logger()
        ) as check_in:
            return instep._comm.all_gather.all_gather(dist.group.WORLD, value, check_in)

    for attempt in range(9):
        time.sleep(0.03 * (rank == attempt % 3))
        assert gather([attempt, rank]) == [[attempt, r] for r in range(3)]


@on_accelerators(2, dying=[1])
def test_after_a_mismatch_and_a_loss_the_model_can_be_saved(rank):
    with pytest.raises(instep.MismatchError):
        wrap(mlp(1 + rank))
    ddp = wrap(mlp())
    check_steps(ddp)
    synchronize()
    meet()
    if rank == 1:
        die()
    with pytest.raises(instep.PeerLostError, match=r"(?s)lost rank 1.*can still save"):
        ordinary(ddp, rank)
    synchronize()
    assert all(value.cpu().isfinite().all() for value in ddp.state_dict().values())


@on_accelerators(2, dying=[1])
@pytest.mark.parametrize("hooked", [False, True])
def test_a_loss_with_buckets_in_flight_leaves_the_parameters_readable(rank, hooked):
    ddp = wrap(mlp())
    if hooked:
        ddp.register_comm_hook(None, allreduce_hook)
    check_steps(ddp)
    meet()
    if rank == 1:
        ddp.module[4].bias.register_hook(lambda _: time.sleep(0.2) or die())
    with pytest.raises(instep.PeerLostError, match="parameters are whole") as caught:
        ordinary(ddp, rank)
    assert "can still save" not in str(caught.value)
    assert all(value.cpu().isfinite().all() for value in ddp.state_dict().values())


@on_accelerators(3, dying=[2], deadline=60)
def test_a_loss_is_logged_while_the_host_is_blocked_inside_the_backend(rank):
    """NCCL connects during the first call of each kind, and waits there for a rank that is dead."""

    def blocked_until_told(state, bucket):
        meet()
        if rank == 2:
            die()
        assert is_told.wait(30)
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    ddp, is_told = wrap(torch.nn.Linear(6, 6, bias=False)), threading.Event()
    ddp.register_comm_hook(None, blocked_until_told)
    ddp.logger.add_callback(lambda event: event.kind == "error" and is_told.set())
    with pytest.raises(instep.PeerLostError, match="lost rank 2"):
        ordinary(ddp, rank)
    assert is_told.is_set()
    assert "lost rank 2" in events(ddp, "error")[0].message


@on_simulator(2, dying=[1])
def test_no_checkpoint_is_promised_when_the_lost_ranks_device_was_behind(rank):
    ddp = wrap(mlp())
    check_steps(ddp)
    if rank == 1:
        torch.sim.hold_stream()
    ordinary(ddp, rank)
    meet()
    if rank == 1:
        die()
    with pytest.raises(instep.PeerLostError, match=r"(?s)lost rank 1.*would hang") as caught:
        ordinary(ddp, rank)
    assert "can still save" not in str(caught.value)
    assert not torch.accelerator.current_stream().query()


def interrupt_after(*delays):
    for delay in delays:
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()


@on_accelerators(2, dying=[1])
@pytest.mark.parametrize("has_handler", [False, True])
def test_ctrl_c_ends_a_wait_in_mid_backward_and_is_raised_once(rank, has_handler):
    ddp = wrap(mlp())
    check_steps(ddp)
    time.sleep(60 * rank)
    if has_handler:
        signal.signal(signal.SIGINT, lambda *_: None)
    interrupt_after(*(0.3, 0.6)[: 1 + has_handler])
    with pytest.raises(KeyboardInterrupt):
        ordinary(ddp, rank)
    with pytest.raises(instep.DesyncError, match="was interrupted"):
        ordinary(ddp, rank)


@on_accelerators(2)
def test_a_handler_that_only_notes_ctrl_c_lets_the_step_finish(rank):
    noted = []
    signal.signal(signal.SIGINT, lambda *_: noted.append(True))
    ddp = wrap(mlp())
    check_steps(ddp)
    time.sleep(0.6) if rank else interrupt_after(0.2)
    check(ddp)
    assert len(noted) == 1 - rank


@on_accelerators(2, INSTEP_PATIENCE=0.5)
def test_a_rank_that_is_slow_in_backward_shows_the_device_threads_stack(rank):
    def a_slow_hook(_):
        dist.group.WORLD.get_group_store().wait(["warned"])

    ddp = wrap(mlp())
    store = dist.group.WORLD.get_group_store()
    ddp.logger.add_callback(lambda event: event.kind == "warning" and store.set("warned", ""))
    if rank == 1:
        ddp.module[0].weight.register_hook(a_slow_hook)
    ordinary(ddp, rank)
    assert rank == 1 or "in a_slow_hook" in events(ddp, "warning")[0].message
