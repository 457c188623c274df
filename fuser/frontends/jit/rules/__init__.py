"""Rules for NumPy's functions, and for Python's on numbers. Importing one registers it."""

from fuser.frontends.jit.rules import (  # noqa: F401
    creation,
    matrices,
    products,
    scalars,
    searching,
    special,
    statistics,
    stencils,
)
