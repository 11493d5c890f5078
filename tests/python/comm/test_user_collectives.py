"""A rank that is long blocked in one of torch's collectives is told what every rank is doing."""

import concurrent.futures
import gc
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist

from devices import ACCELERATORS, case, here, synchronize
from oracle import check, events, mlp, ordinary, wrap
from ranks import flag, launch, on_every_device, on_ranks, wait_until
from sharded import Pair, plain

PATIENCE = 0.3


def blocking(total):
    dist.all_reduce(total)
    return total.item()


def asynchronous(total):
    work = dist.all_reduce(total, async_op=True)
    work.wait()
    return total.item()


def of_objects(total):
    dist.all_gather_object([None] * dist.get_world_size(), total.item())


def save_results(has_warned):
    for warned in has_warned:
        warned.wait()


def warnings_of(ddp):
    return [event for event in events(ddp, "warning") if event.data["cause"] == "collective"]


@pytest.mark.parametrize(
    ("reduce", "where"),
    [
        (of_objects, "shm"),
        *(case(r, k, kind=k) for r in (blocking, asynchronous) for k in ("shm", *ACCELERATORS)),
    ],
)
def test_a_rank_with_fewer_validation_batches_is_shown(reduce, where):
    has_warned = [flag(), flag()]

    def run(rank):
        ddp = wrap(mlp())
        ordinary(ddp, rank)
        backend = dist.group.WORLD._get_backend(here())
        reduce(torch.ones(1, device=here()))
        if rank == 2:
            save_results(has_warned)
            time.sleep(2 * PATIENCE)  # in which a second warning would come
        else:
            ddp.logger.add_callback(lambda _: has_warned[rank].set())
        reduce(torch.ones(1, device=here()))
        assert dist.group.WORLD._get_backend(here()) is backend
        seen = warnings_of(ddp)
        check(ddp)
        return [(event.message, event.data["ranks"]) for event in seen]

    *waiting, late = launch(run, 3, where, INSTEP_PATIENCE=PATIENCE)
    assert late == []
    for ((message, ranks),) in waiting:
        assert ranks == [2]
        assert f"in {reduce.__name__}" in message and "in save_results" in message
        assert "unequal numbers of batches" in message
        if where == "shm" and reduce is not asynchronous:
            call = "all_reduce" if reduce is blocking else "all_gather_object"
            assert f"is in torch.distributed.{call}\n  rank 2:" in message


def test_ranks_outside_the_collectives_group_are_left_out():
    has_warned = flag()

    def run(rank):
        ddp, pair = wrap(mlp()), dist.new_group([0, 2])
        ddp.logger.add_callback(lambda _: has_warned.set())
        if rank != 0:
            has_warned.wait()
        if rank != 1:
            dist.barrier(pair)
        return [event.message for event in warnings_of(ddp)]

    (message,), *_ = launch(run, 3, INSTEP_PATIENCE=PATIENCE)
    assert "rank 2: has issued 0 collectives" in message and "rank 1" not in message


@on_every_device(2, INSTEP_PATIENCE=PATIENCE)
def test_a_collective_that_nobody_waits_for_is_no_alarm(rank):
    ddp, total = wrap(mlp()), torch.ones(1, device=here())
    ordinary(ddp, rank)
    synchronize()
    time.sleep(3 * PATIENCE * rank)
    work = dist.all_reduce(total, async_op=True)
    store = dist.group.WORLD.get_group_store()
    store.add("issued", 1)
    while store.add("issued", 0) < 2:
        time.sleep(3 * PATIENCE)
    work.wait()
    assert total.item() == 2 and warnings_of(ddp) == []


@pytest.mark.parametrize("backend", ["gloo", "instep"])
def test_many_short_waits_at_one_line_are_no_long_one(backend):
    def run(rank):
        ddp = wrap(mlp())
        for _ in range(300):
            time.sleep(0.005 * rank)
            dist.barrier()
        assert warnings_of(ddp) == []

    launch(run, backend=backend, INSTEP_PATIENCE=1)


@on_ranks(2, INSTEP_PATIENCE=PATIENCE)
def test_the_watching_thread_ends_with_the_last_group(rank):
    def is_watching():
        return any(thread.name == "instep-look" for thread in threading.enumerate())

    group = dist.new_group()
    ddp = wrap(mlp(), process_group=group)
    assert is_watching()
    dist.barrier()
    dist.destroy_process_group(group)
    del ddp, group
    wait_until(lambda: not is_watching())


@on_ranks(2, INSTEP_PATIENCE=PATIENCE)
def test_a_frame_that_was_looked_at_frees_its_tensors_when_it_returns(rank):
    def linger():
        tensor = torch.ones(1)
        time.sleep(2 * PATIENCE)
        return weakref.ref(tensor)

    wrap(mlp())
    gc.disable()
    freed = linger()
    wait_until(lambda: freed() is None, seconds=20)


@pytest.mark.parametrize("is_main_busy", [False, True])
@pytest.mark.parametrize("transport", ["shm", "c10d"])
def test_threads_that_each_train_a_model_raise_no_alarm(is_main_busy, transport):
    """Each rank starts with another wrapper, and its second thread comes late."""

    def run(rank):
        wrappers, done = [wrap(mlp()), wrap(mlp())], []

        def train(number):
            time.sleep(1.5 * (number != rank))
            for step in range(3):
                ordinary(wrappers[number], rank, step)
            done.append(number)

        on_main = [rank] * is_main_busy
        threads = [threading.Thread(target=train, args=[n]) for n in (0, 1) if n not in on_main]
        for thread in threads:
            thread.start()
        for number in on_main:
            train(number)
        for thread in threads:
            thread.join()
        assert sorted(done) == [0, 1]
        for ddp in wrappers:
            assert events(ddp, "error") == []
            check(ddp)

    launch(run, 2, transport, INSTEP_PATIENCE=PATIENCE)


@on_ranks(2)
def test_threads_may_reach_their_sharded_optimizers_in_any_order(rank):
    def train(number):
        pairs[number].backward()
        time.sleep(0.4 * (number if rank else 2 - number))
        pairs[number].step()

    pairs = [Pair(mlp(1 + number), wrap=plain) for number in range(3)]
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        list(threads.map(train, range(3)))
    for pair in pairs:
        pair.train()
