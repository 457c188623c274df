"""Models of Python's own functions. Importing a module registers its own."""

from fuser.frontends.jit.models import consumers, gradients, operators  # noqa: F401
