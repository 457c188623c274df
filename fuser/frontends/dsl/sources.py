"""nvFuser's ways to read generated code and schedules. Each gives a part of a report."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from fuser.arguments import Argument
from fuser.errors import FuserError, InputError
from fuser.executable import Executable
from fuser.frontends import inspecting
from fuser.ir.nodes import TensorView
from fuser.ir.scalars import Constant

if TYPE_CHECKING:
    from fuser.frontends.inspecting import Report

_EXAMPLE_SIZE = 64


class Sources:
    """A base of `FusionDefinition`. Flags that only nvFuser's own text has are ignored."""

    def _executable_and(self, inputs: Sequence[Any] | None) -> tuple[Executable, list[Any]]:
        """The executable, and the inputs of its IR. Nothing random advances."""
        raise NotImplementedError

    def inspect(
        self,
        inputs: Sequence[Any],
        target: str = "c",
        *,
        assembly: bool = False,
        timed: bool = False,
    ) -> Report:
        """Report how the fusion compiles for these inputs. Only `timed` runs anything.

        In place of an array, an input may be `(shape, dtype)` or `(shape, dtype, strides)`.
        """
        executable, flat = self._executable_and(inspecting.describe_shapes(inputs))
        return inspecting.inspect(executable, flat, target, assembly=assembly, timed=timed)

    @property
    def fec(self) -> ExecutorCache:
        """nvFuser's other names for the calls that give code, and `is_compiled(inputs)`."""
        return ExecutorCache(self)

    def cuda_code_for(
        self, inputs: Sequence[Any], intrinsic_code: bool = False, **ignored: object
    ) -> str:
        """The CUDA source of every kernel for these inputs. It needs no GPU."""
        return _source(self.inspect(inputs, "cuda"))

    def last_cuda_code(self, intrinsic_code: bool = False, **ignored: object) -> str:
        """The CUDA source for the variant that the last call on the CPU ran."""
        return _source(self._last_report())

    def scheduled_fusion_ir_for(
        self, inputs: Sequence[Any], tensor_transforms: bool = False, **ignored: object
    ) -> str:
        """The IR after the last pass, and each kernel's schedule for a GPU."""
        return _scheduled_ir(self.inspect(inputs, "cuda"))

    def last_scheduled_fusion_ir(self, tensor_transforms: bool = False, **ignored: object) -> str:
        """`scheduled_fusion_ir_for` the variant that the last call on the CPU ran."""
        return _scheduled_ir(self._last_report())

    def _last_report(self) -> Report:
        executable, _ = self._executable_and(None)
        arguments = _last_arguments(executable)
        if arguments is None:
            raise FuserError("The fusion has not run yet. Call execute, or use inspect(inputs).")
        return inspecting.inspect(executable, arguments, "cuda")


class ExecutorCache:
    """`fd.fec`."""

    def __init__(self, definition: Sources) -> None:
        self.get_cuda_kernel = definition.cuda_code_for
        self.get_scheduled_ir = definition.scheduled_fusion_ir_for
        self.get_most_recent_scheduled_ir = definition.last_scheduled_fusion_ir
        self._definition = definition

    def is_compiled(self, inputs: Sequence[Any], device: object = None) -> bool:
        """Whether a variant that serves these inputs is loaded."""
        executable, flat = self._definition._executable_and(inputs)
        return executable.serving(flat) is not None


class KernelExecutor(NamedTuple):
    """`fd.ke`."""

    is_compiled: Callable[[], bool]


def example_source(executable: Executable) -> str:
    """The CUDA source for the last call or, before any, for row-major inputs."""
    arguments: Sequence[Any] = _last_arguments(executable) or [
        (tuple(e.value if isinstance(e, Constant) else _EXAMPLE_SIZE for e in v.shape), v.dtype)
        if isinstance(v, TensorView)
        else v.dtype.numpy.type(_EXAMPLE_SIZE).item()
        for v in executable.fusion.inputs
    ]
    try:
        return _source(inspecting.inspect(executable, arguments, "cuda"))
    except InputError as error:
        raise InputError(
            "print_kernel has no inputs to go by, and made-up ones do not fit. "
            f"Call execute first, or use inspect(inputs). {error}"
        ) from None


def _last_arguments(executable: Executable) -> Sequence[Argument] | None:
    recent = executable.launcher.recent()
    return next((each.arguments for each in executable.variants if each.variant is recent), None)


def _source(report: Report) -> str:
    return "\n".join(kernel.source for kernel in report.kernels)


def _scheduled_ir(report: Report) -> str:
    return "\n\n".join([report.stages[-1].ir, *(kernel.schedule for kernel in report.kernels)])
