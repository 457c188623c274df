"""Bundles: fusions as C sources that need no Python, and running a built one from Python."""
