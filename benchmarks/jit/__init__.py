"""Whole NumPy programs under `fuser.jit`, against NumPy, Numba and JAX."""
