"""Spells kernel IR as C or CUDA."""
