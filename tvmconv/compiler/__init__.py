"""Compiles workloads and tensor expressions: config selection, cache keys and `Kernel`."""
