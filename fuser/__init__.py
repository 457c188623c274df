"""A symbolic fusion compiler: one compiled kernel serves every input size."""

import importlib as _importlib
import typing as _typing

from fuser._version import __version__
from fuser.dtypes import DataType
from fuser.errors import FuserError, NoDerivativeError, ScheduleError, SlowLoopWarning
from fuser.frontends.custom import custom_op
from fuser.frontends.dsl import schedule
from fuser.frontends.dsl.definition import FusionDefinition
from fuser.frontends.dsl.layouts import compute_tensor_descriptor
from fuser.frontends.dsl.loops.axes import IterDomain, Merge, Split
from fuser.frontends.dsl.loops.kinds import (
    CacheOp,
    IdMappingMode,
    LoadStoreOpType,
    MemoryType,
    ParallelType,
    SchedulerType,
)
from fuser.frontends.dsl.recording import BroadcastOp, ReshapeOp, SqueezeOp
from fuser.frontends.dsl.scheduling import idm
from fuser.frontends.dsl.values import Scalar, TensorView, Val, Vector
from fuser.frontends.dsl.values import TensorView as Tensor
from fuser.frontends.dsl.versions import version
from fuser.frontends.gradients import grad, stop_gradient, value_and_grad, vjp
from fuser.frontends.jit.function import jit
from fuser.frontends.random_state import manual_seed
from fuser.runtime.pool import empty_pool
from fuser.runtime.statistics import stats
from fuser.settings import configure

if _typing.TYPE_CHECKING:
    from fuser.tools.export.loading import load
    from fuser.tools.export.writing import export
else:
    # Most programs need neither, and `export` brings the whole compiler with it.
    _LATER = {"export": "fuser.tools.export.writing", "load": "fuser.tools.export.loading"}

    def __getattr__(name):
        if name not in _LATER:
            raise AttributeError(f"module 'fuser' has no attribute {name!r}")
        return getattr(_importlib.import_module(_LATER[name]), name)


__all__ = [
    "BroadcastOp",
    "CacheOp",
    "DataType",
    "FuserError",
    "FusionDefinition",
    "IdMappingMode",
    "IterDomain",
    "LoadStoreOpType",
    "MemoryType",
    "Merge",
    "NoDerivativeError",
    "ParallelType",
    "ReshapeOp",
    "Scalar",
    "ScheduleError",
    "SchedulerType",
    "SlowLoopWarning",
    "Split",
    "SqueezeOp",
    "Tensor",
    "TensorView",
    "Val",
    "Vector",
    "__version__",
    "compute_tensor_descriptor",
    "configure",
    "custom_op",
    "empty_pool",
    "export",
    "grad",
    "idm",
    "jit",
    "load",
    "manual_seed",
    "schedule",
    "stats",
    "stop_gradient",
    "value_and_grad",
    "version",
    "vjp",
]
