"""``Run`` and ``GlobalBatchSampler``: training that ends the same whatever interrupts it."""
