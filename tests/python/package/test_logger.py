import gc
import logging
import weakref

import pytest
import torch
import torch.distributed as dist

import instep
from oracle import check, check_steps, events, mlp, ordinary, wrap
from ranks import on_ranks


@on_ranks(2)
def test_callbacks_get_steps_and_plans_until_removed(rank):
    ddp = wrap(mlp(2), bucket_cap_mb=1)
    seen = []
    handle = ddp.logger.add_callback(seen.append)
    check_steps(ddp, steps=2)
    handle.remove()
    check(ddp)
    steps = [event for event in seen if event.kind == "step"]
    assert [(e.data["step"], e.data["bytes"], e.rank) for e in steps] == [
        (1, 336, rank),
        (2, 336, rank),
    ]
    (bucket,) = events(ddp, "plan")[-1].data["buckets"]
    assert sorted(bucket) == ["0.bias", "0.weight", "2.bias", "2.weight"]


@on_ranks(2)
def test_a_callback_that_raises_does_not_break_training(caplog):
    ddp = wrap(mlp())
    ddp.logger.add_callback(lambda event: 1 / 0)
    check_steps(ddp)
    assert "ZeroDivisionError" in caplog.text


@on_ranks(2)
def test_a_failed_constructor_reaches_python_logging(rank, caplog):
    with pytest.raises(instep.MismatchError) as caught:
        wrap(mlp(1 + rank))
    (record,) = caplog.records
    assert (record.name, record.levelno) == ("instep", logging.ERROR)
    assert record.event.message == str(caught.value)
    assert "2.weight" in record.event.data["names"]


@on_ranks(2)
def test_logging_data_follows_steps_and_errors(rank):
    ddp = wrap(mlp())
    check_steps(ddp, steps=2)
    data = ddp._get_ddp_logging_data()
    assert (data["iteration"], data["has_error"]) == (2, 0)
    if rank == 0:
        ddp.module.append(mlp(1))
    with pytest.raises(instep.MismatchError) as caught:
        ordinary(ddp, rank)
    data = ddp._get_ddp_logging_data()
    assert (data["has_error"], data["error"]) == (1, str(caught.value))


@on_ranks(2, transports=["auto"])
def test_torchs_logger_hears_errors_too(rank):
    theirs = torch.nn.parallel.DistributedDataParallel(mlp())
    with pytest.raises(instep.MismatchError):
        instep.verify_params_across_processes(None, [torch.ones(1 + rank)], theirs.logger)
    assert "appears not to match sizes" in theirs._get_ddp_logging_data()["error"]
    with pytest.raises(instep.Error):
        instep.compute_bucket_assignment_by_size([], [], logger=theirs.logger)
    assert "bucket_size is empty" in theirs._get_ddp_logging_data()["error"]
    dist.barrier()


@on_ranks(2)
def test_a_callback_that_refers_to_the_wrapper_does_not_keep_it_alive():
    ddp = wrap(mlp())
    ddp.logger.add_callback(lambda event, ddp=ddp: ddp.stats())
    check(ddp)
    references = [weakref.ref(ddp), weakref.ref(ddp.logger), weakref.ref(ddp.module[0].weight)]
    del ddp
    gc.collect()
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_pythons_logger_hears_errors_in_place_of_insteps(caplog):
    mine = logging.getLogger("mine")
    with pytest.raises(instep.Error, match="bucket_size is empty"):
        instep.compute_bucket_assignment_by_size(tensors=[], bucket_size=[], logger=mine)
    assert [(r.name, r.levelname) for r in caplog.records] == [("mine", "ERROR")]


@on_ranks(2, transports=["auto"])
def test_under_patch_torchs_functions_take_the_wrappers_logger(rank):
    theirs = dist._compute_bucket_assignment_by_size
    with instep.patch():
        ddp = torch.nn.parallel.DistributedDataParallel(mlp())
        params = list(ddp.parameters())
        buckets = dist._compute_bucket_assignment_by_size(params, [100], logger=ddp.logger)
        assert buckets == theirs(params, [100])
        with pytest.raises(RuntimeError, match="appears not to match sizes"):
            dist._verify_params_across_processes(
                process_group=dist.group.WORLD, params=[torch.ones(1 + rank)], logger=ddp.logger
            )
    assert ddp._get_ddp_logging_data()["has_error"]
    assert dist._compute_bucket_assignment_by_size is theirs


def test_wrong_loggers_and_callbacks_are_refused():
    with pytest.raises(TypeError, match="logger must be"):
        instep.compute_bucket_assignment_by_size([], [1], logger="instep")
    with pytest.raises(TypeError, match="must be callable"):
        instep.Logger().add_callback(None)
