"""Tensors that have the same value on all ranks. Each module imports only those listed before it.

``membership``  which group a tensor is replicated over, and how that is stored
``parameters``  the wrappers' parameters, which count as replicated
``operations``  which operations may give different ranks different results
``sharded``     arithmetic with ``ShardedTensor`` and ``DTensor``
``comparison``  the check that the promise holds
``tensor``      the subclass
"""

from instep._replicated.parameters import replicated_parameters
from instep._replicated.tensor import ReplicatedTensor

__all__ = ["ReplicatedTensor", "replicated_parameters"]
