"""Cuts a fusion into kernels and library calls."""
