"""The ways to train with AdamW that the sharded benchmarks compare. Each wraps a module."""

import contextlib

from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as TorchDDP
from torch.optim import AdamW

import instep


def sharding(oss_class, wrapper_class, **options):
    def setup(module, **defaults):
        optimizer = oss_class(module.parameters(), AdamW, **defaults)
        return wrapper_class(module, optimizer, **options), optimizer

    return setup


def torch_ddp(module, _=None):
    return TorchDDP(module, gradient_as_bucket_view=True, bucket_cap_mb=5)


def unsharded(wrap):
    return lambda module, **defaults: (wrap(module), AdamW(module.parameters(), **defaults))


SETUPS = {
    "instep, both sharded": sharding(instep.OSS, instep.ShardedDataParallel),
    "instep, OSS under DDP": sharding(instep.OSS, lambda m, _: instep.DistributedDataParallel(m)),
    "instep, plain DDP": unsharded(instep.DistributedDataParallel),
    "torch, ZeroRedundancyOptimizer": sharding(ZeroRedundancyOptimizer, torch_ddp),
    "torch, plain DDP": unsharded(torch_ddp),
}

with contextlib.suppress(ImportError):
    from fairscale.nn import ShardedDataParallel
    from fairscale.optim import OSS

    SETUPS["fairscale"] = sharding(OSS, ShardedDataParallel)
    SETUPS["fairscale, no buckets"] = sharding(OSS, ShardedDataParallel, reduce_buffer_size=0)
