"""Loops and branches in the DSL, against Numba and NumPy."""
