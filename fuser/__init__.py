"""A symbolic fusion compiler: one compiled kernel serves every input size."""

from fuser._version import __version__
from fuser.dtypes import DataType
from fuser.errors import FuserError
from fuser.frontends.custom import custom_op
from fuser.frontends.dsl.definition import FusionDefinition
from fuser.frontends.dsl.layouts import compute_tensor_descriptor
from fuser.frontends.dsl.values import Scalar, TensorView, Val, Vector
from fuser.frontends.dsl.values import TensorView as Tensor
from fuser.frontends.dsl.versions import version
from fuser.frontends.random_state import manual_seed
from fuser.runtime._native import empty_pool
from fuser.runtime.statistics import stats
from fuser.settings import configure

__all__ = [
    "DataType",
    "FuserError",
    "FusionDefinition",
    "Scalar",
    "Tensor",
    "TensorView",
    "Val",
    "Vector",
    "__version__",
    "compute_tensor_descriptor",
    "configure",
    "custom_op",
    "empty_pool",
    "manual_seed",
    "stats",
    "version",
]
