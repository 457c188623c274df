"""The IR of each ATen op that we take. Importing the modules fills `RULES`."""

from fuser.frontends.torch_backend.rules import (
    elementwise,
    factories,
    lookups,
    networks,
    pooling,
    products,
    reductions,
    scatters,
    shapes,
)
from fuser.frontends.torch_backend.rules.registry import RULES, Kind, Site, UnsupportedError

__all__ = [
    "RULES",
    "Kind",
    "Site",
    "UnsupportedError",
    "elementwise",
    "factories",
    "lookups",
    "networks",
    "pooling",
    "products",
    "reductions",
    "scatters",
    "shapes",
]
