"""Models of Python's own functions. Importing a module registers its own."""

from fuser.frontends.jit.models import consumers, operators  # noqa: F401
