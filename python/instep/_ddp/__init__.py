"""``DistributedDataParallel``, with one module for each feature around it."""
