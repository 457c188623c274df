"""Gradients, against hand-written backwards and against JAX."""
