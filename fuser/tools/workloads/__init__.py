"""The programs that the benchmarks and diff-bench measure, by name."""

from fuser.tools.workloads.core import AWKWARD_SHAPES, CORE
from fuser.tools.workloads.sweep import SWEEP, Check
from fuser.tools.workloads.wide import WIDE
from fuser.tools.workloads.workload import Array, Operand, Problem, Shape, Workload

WORKLOADS = CORE | WIDE

__all__ = [
    "AWKWARD_SHAPES",
    "CORE",
    "SWEEP",
    "WIDE",
    "WORKLOADS",
    "Array",
    "Check",
    "Operand",
    "Problem",
    "Shape",
    "Workload",
]
