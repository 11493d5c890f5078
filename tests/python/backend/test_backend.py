"""The c10d backend gives what one process computes from every rank's input."""

import copy
import functools
import operator

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard

import devices
import instep
from oracle import batch, check_steps, descend, mlp, ordinary, wrap
from ranks import ALL_SIZES, EVERY, launch, on_ranks, python, script_in_a_fork

pytestmark = pytest.mark.shares_ranks

on_instep = functools.partial(on_ranks, transports=EVERY, backend="instep")

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
ANY = {
    ReduceOp.SUM: operator.add,
    ReduceOp.PRODUCT: operator.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
}
BITWISE = {ReduceOp.BAND: operator.and_, ReduceOp.BOR: operator.or_, ReduceOp.BXOR: operator.xor}


def values(rank, *shape, dtype=torch.float32):
    """Small enough for every sum and product to be exact."""
    noise = torch.Generator().manual_seed(rank)
    return torch.randint(-2, 3, shape, generator=noise).to(dtype)


def total(size, *shape):
    return sum(values(rank, *shape) for rank in range(size))


def same(actual, expected):
    are_alike = type(actual) is type(expected) is torch.Tensor and actual.dtype == expected.dtype
    if are_alike and torch.equal(actual, expected):  # which is far quicker
        return
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@on_instep(*ALL_SIZES)
def test_all_reduce_with_every_operation_and_dtype(rank, size):
    for dtype in [*FLOATS, *INTEGERS, torch.bool]:
        for op, rule in (ANY if dtype.is_floating_point else ANY | BITWISE).items():
            tensor = values(rank, 67, dtype=dtype)
            dist.all_reduce(tensor, op)
            same(tensor, functools.reduce(rule, (values(r, 67, dtype=dtype) for r in range(size))))
    for dtype in (torch.float64, torch.complex64, torch.int64):
        tensor = values(rank, 67, dtype=dtype) * 10
        dist.all_reduce(tensor, ReduceOp.AVG)
        torch.testing.assert_close(tensor, (total(size, 67).double() * 10 / size).to(dtype))


def check_each_collective(rank, size, shape):
    everybody = [values(r, *shape) for r in range(size)]
    for strided in (False, True):

        def fresh(like, strided=strided):
            return like.t().contiguous().t() if strided else like.clone()

        mine, root = everybody[rank], size - 1
        dist.all_reduce(tensor := fresh(mine))
        same(tensor, sum(everybody))
        dist.broadcast(tensor := fresh(mine), root)
        same(tensor, everybody[root])
        dist.reduce(tensor := fresh(mine), root)
        same(tensor, sum(everybody) if rank == root else mine)
        dist.all_gather(parts := [fresh(mine) for _ in range(size)], fresh(mine))
        same(parts, everybody)
        dist.all_gather_into_tensor(whole := fresh(mine.repeat(size, 1)), fresh(mine))
        same(whole, torch.cat(everybody))
        dist.reduce_scatter(tensor := fresh(mine), [fresh(mine * r) for r in range(size)])
        same(tensor, sum(everybody) * rank)
        dist.reduce_scatter_tensor(tensor := fresh(mine), fresh(whole * rank), ReduceOp.MAX)
        same(tensor, (mine * (size - 1)).relu())


@on_instep(*ALL_SIZES)
@pytest.mark.parametrize("shape", [(0, 2), (3, 5)])
def test_each_collective_on_plain_and_strided_tensors(rank, size, shape):
    check_each_collective(rank, size, shape)


@on_instep(*ALL_SIZES, soak=(4, 7))
def test_each_collective_on_large_tensors(rank, size):
    check_each_collective(rank, size, (700, 1001))


@on_instep(3)
def test_parts_may_be_uneven_or_in_place(rank, size):
    parts = [torch.empty(r, 2) for r in range(size)]
    dist.all_gather(parts, values(rank, rank, 2))
    same(parts, [values(r, r, 2) for r in range(size)])
    dist.reduce_scatter(own := torch.empty(rank, 2), parts)
    same(own, parts[rank] * size)
    whole = values(rank, size, 50_000)
    dist.reduce_scatter_tensor(whole[rank], whole.view(-1))
    dist.all_gather_into_tensor(whole.view(-1), whole[rank])
    same(whole, total(size, size, 50_000))


@on_instep(3)
def test_what_gloo_runs(rank, size):
    parts = [torch.empty(2) for _ in range(size)] if rank == 1 else None
    dist.gather(values(rank, 2), parts, dst=1)
    dist.scatter(back := torch.empty(2), parts, src=1)
    same(back, values(rank, 2))
    dist.all_to_all_single(column := torch.empty(size), values(rank, size))
    same(column, torch.stack([values(r, size)[rank] for r in range(size)]))
    sending = dist.isend(values(rank, 4), (rank + 1) % size)
    received = torch.empty(4)
    assert dist.recv(received) == (rank - 1) % size
    sending.wait()
    same(received, values((rank - 1) % size, 4))
    dist.all_reduce(sparse := values(rank, 9).to_sparse())
    same(sparse.to_dense(), total(size, 9))
    dist.all_gather_object(objects := [None] * size, "x" * rank)
    assert objects == ["", "x", "xx"]


@on_instep(2, 3)
def test_asynchronous_calls_keep_their_order_and_do_not_block(rank, size):
    tensors = [values(rank, 1000 * n) for n in range(20)]
    if rank == 1:
        dist.recv(torch.empty(1), 0)  # so rank 0's calls must return before rank 1 makes any
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    if rank == 0:
        assert not works[0].is_completed()
        with pytest.raises(RuntimeError, match="timed out"):
            works[0].wait(dist.default_pg_timeout / 1e6)
        dist.send(torch.ones(1), 1)

    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    same(works[-1].get_future().then(again).wait(), total(size, 19_000) * size)
    assert all(work.wait() for work in works)
    same(tensors[:-1], [total(size, 1000 * n) for n in range(19)])


@on_instep(2)
def test_parameters_and_inference_tensors(rank, size):
    param = torch.nn.Parameter(values(rank, 3, 2).t())
    dist.all_reduce(param)
    same(param.detach(), total(size, 3, 2).t())
    with torch.inference_mode():
        tensor = values(rank, 3, 2).t()
        dist.all_reduce(tensor, async_op=True).get_future().wait()
    same(tensor, total(size, 3, 2).t())


@on_instep(4)
def test_subgroups_functional_collectives_and_dtensor(rank, size):
    pair = dist.new_group([1, 3], backend="instep")
    if rank in (1, 3):
        dist.broadcast(tensor := values(rank, 5), 3, pair)
        same(tensor, values(3, 5))
    inputs = [values(rank, 4), values(rank, 4, dtype=torch.int64)]
    results = functional.all_reduce_coalesced(inputs, "sum", dist.group.WORLD)
    same([result + 0 for result in results], [total(size, 4), total(size, 4).long()])
    mesh = init_device_mesh("cpu", (size,))
    partial = DTensor.from_local(values(rank, 8, 3), mesh, [Partial()])
    same(partial.redistribute(mesh, [Shard(0)]).full_tensor(), total(size, 8, 3))


@on_instep(2, 3)
def test_fsdp2_trains_as_one_process(rank, size):
    model = mlp()
    alone = copy.deepcopy(model)
    mesh = init_device_mesh("cpu", (size,))
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
    for step in range(4):
        ordinary(model, rank, step)
        alone(torch.cat([batch(r, step) for r in range(size)])).square().mean().backward()
        for trained in (model, alone):
            descend(trained)
            trained.zero_grad()
    torch.testing.assert_close(
        [p.full_tensor() for p in model.parameters()], list(alone.parameters())
    )


@on_instep(2)
@pytest.mark.parametrize("wrapper", [wrap, torch.nn.parallel.DistributedDataParallel])
def test_either_wrapper_trains_on_it(wrapper):
    check_steps(wrapper(mlp(norm=True)))


@pytest.mark.parametrize("backend", ["cpu:instep", "cpu:gloo", "cpu:instep,cuda:gloo"])
def test_backends_chosen_by_device(backend):
    def run(rank):
        check_steps(wrap(mlp()))
        check_steps(torch.nn.parallel.DistributedDataParallel(mlp()))
        dist.barrier()
        return dist.group.WORLD._get_backend(torch.device("cpu")).name()

    assert launch(run, backend=backend) == [backend.split(",")[0][4:]] * 2


@pytest.mark.sim
@pytest.mark.parametrize("backend", ["cpu:instep,sim:simnccl2", "sim:simnccl2,cpu:instep"])
def test_beside_another_custom_backend_it_is_refused(backend):
    def run(rank):
        devices.register_simulator()
        with pytest.raises(instep.Error, match='Use "cpu:gloo,sim:simnccl2"'):
            dist.new_group(backend=backend)
        dist.barrier(dist.new_group(backend="instep"))

    launch(run)


def test_the_import_does_not_change_groups_that_do_not_use_it():
    # In a fresh interpreter, since torch's own test plugins have that very effect.
    result = python(
        "-c",
        "import instep, torch.distributed as dist\n"
        "dist.init_process_group('cpu:gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "print(dist.group.WORLD.name())",
    )
    assert result.stdout == "gloo\n"


SPAWNED = """
import sys, torch, torch.distributed as dist, instep

def run(rank, path, own, common):
    dist.init_process_group("instep", store=dist.FileStore(path, 2), rank=rank, world_size=2)
    dist.all_reduce(own[rank])
    dist.all_reduce(common, async_op=True)  # never waited for

if __name__ == "__main__":
    own = [torch.full((100_000,), 1.0 + rank).share_memory_() for rank in range(2)]
    common = torch.ones(100_000).share_memory_()
    torch.multiprocessing.spawn(run, (sys.argv[1], own, common), 2)
    print([tensor.unique().tolist() for tensor in (*own, common)])
"""


def test_tensors_shared_between_spawned_processes(tmp_path):
    (tmp_path / "job.py").write_text(SPAWNED)
    result = script_in_a_fork(tmp_path / "job.py", tmp_path / "store")
    assert (result.stdout, result.stderr) == ("[[3.0], [3.0], [2.0]]\n", "")
