"""Runs plans on NVIDIA GPUs, for torch tensors and CuPy arrays."""
