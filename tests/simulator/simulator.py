"""A simulated accelerator, "sim", with two devices. docs/gpu.md says what it can and cannot show.

``register()`` adds it to this process. With this folder and its ``autoload`` on PYTHONPATH,
importing torch does that.
"""

import ctypes
import functools
import os
import types

import torch
import torch.distributed as dist

# Each backend, and the name that it gives when asked. The first is the device's default.
BACKENDS = {
    "simnccl": "nccl",
    "simnccl2": "nccl2",
    "simlazy": "nccl-lazy",
    "simxccl2": "xccl2",
    "simgloo": "gloo",
    "simother": "other",
}


@functools.cache
def register():
    torch.utils.rename_privateuse1_backend("sim")
    import _simulator

    ctypes.CDLL(_simulator.__file__, ctypes.RTLD_GLOBAL)  # for instep to find its kernels
    torch._register_device_module("sim", _device_module(_simulator))
    torch.utils.generate_methods_for_privateuse1_backend()
    for name, own_name in BACKENDS.items():
        create = functools.partial(_create_backend, _simulator, own_name)
        dist.Backend.register_backend(name, create, devices=["sim"])
    dist.Backend.default_device_backend_map["sim"] = "simnccl"

    library = torch.library.Library("aten", "IMPL")
    for key in ("Conjugate", "Negative"):  # or their fallback clones, which copies, for ever
        library.impl("_copy_from", torch.library.fallthrough_kernel, key)
    # As with CUDA, Module.to() then keeps the parameters, and so those that are tied.
    library.impl(
        "_has_compatible_shallow_copy_type",
        lambda a, b: a.layout == b.layout,
        "AutogradPrivateUse1",
    )
    for kernel in _SYNC_BATCH_NORM:
        library.impl(kernel.__name__, kernel, "PrivateUse1")
    return library  # the cache keeps it, and so the kernels, alive


def _create_backend(native, name, store, rank, size, timeout):
    options = dist.ProcessGroupGloo._Options()
    # Like NCCL, it has a network of its own, whatever GLOO_SOCKET_IFNAME says.
    interface = os.environ.get("SIMULATOR_INTERFACE", "lo")
    options._devices = [dist.ProcessGroupGloo.create_device(interface=interface)]
    options._threads, options._timeout = 1, timeout
    gloo = dist.ProcessGroupGloo(store, rank, size, options)
    return native.make_backend(gloo, store, name, timeout.total_seconds())


def _device_module(native):
    """``torch.sim``: what torch expects of a device's module, and the simulator's controls."""
    accelerator = torch.accelerator
    module = types.ModuleType("torch.sim")
    vars(module).update({k: v for k, v in vars(native).items() if not k.startswith("_")})
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _lazy_init=lambda: None,  # without it, synchronize() does nothing in torch 2.11
        _is_in_bad_fork=lambda: False,
        device_count=lambda: native.device_count,
        current_device=accelerator.current_device_index,
        set_device=accelerator.set_device_index,
        device=lambda d: accelerator.device_index(
            d if isinstance(d, int) else torch.device(d).index
        ),
        current_stream=accelerator.current_stream,
        synchronize=accelerator.synchronize,
        is_current_stream_capturing=native.is_capturing,
        Stream=lambda device="sim", **options: torch.Stream(device, **options),
        Event=lambda **options: torch.Event("sim", **options),
        stream=lambda stream: stream,
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        memory_allocated=native.allocated_bytes,
        max_memory_allocated=native.peak_bytes,
        reset_peak_memory_stats=native.reset_peak_bytes,
    )
    return module


# SyncBatchNorm's kernels, which torch has only for CUDA.


def _others(x):
    return [0, *range(2, x.dim())]


def _wide(per_channel, x):
    return per_channel.view(1, -1, *[1] * (x.dim() - 2))


def batch_norm_stats(x, eps):
    return x.mean(_others(x)), (x.var(_others(x), correction=0) + eps).rsqrt()


def batch_norm_gather_stats_with_counts(x, means, invstds, old_mean, old_var, rate, eps, counts):
    count, shares = counts.sum(), (counts / counts.sum())[:, None]
    mean = (means * shares).sum(0)
    var = ((invstds**-2 - eps + (means - mean) ** 2) * shares).sum(0)
    if old_mean is not None:
        old_mean.lerp_(mean, rate)
        old_var.lerp_(var * count / (count - 1), rate)
    return mean, (var + eps).rsqrt()


def batch_norm_elemt(x, weight, bias, mean, invstd, eps):
    return (x - _wide(mean, x)) * _wide(invstd * weight, x) + _wide(bias, x)


def batch_norm_backward_reduce(dy, x, mean, invstd, weight, *wanted):
    total, moment = dy.sum(_others(x)), (dy * (x - _wide(mean, x))).sum(_others(x))
    return total, moment, moment * invstd, total.clone()


def batch_norm_backward_elemt(dy, x, mean, invstd, weight, total, moment, counts):
    count = counts.sum()
    slope = (x - _wide(mean, x)) * _wide(invstd**2 * moment / count, x)
    return (dy - _wide(total / count, x) - slope) * _wide(invstd * weight, x)


_SYNC_BATCH_NORM = (
    batch_norm_stats,
    batch_norm_gather_stats_with_counts,
    batch_norm_elemt,
    batch_norm_backward_reduce,
    batch_norm_backward_elemt,
)
