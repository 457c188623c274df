"""Which loops run inside one kernel. The others repeat their kernels in the executor."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from fuser.analysis.assumptions import Assumptions
from fuser.analysis.independence import Independence, Versions
from fuser.analysis.ranges import Ranges
from fuser.dtypes import DataType
from fuser.ir import flow
from fuser.ir.evaluate_scalars import Evaluate
from fuser.ir.library import is_product, product_space
from fuser.ir.nodes import Call, Fusion, Reduce, Scatter, TensorView
from fuser.ir.printer import op_name
from fuser.ir.scalars import FALSE, ONE, TRUE, Scalar, integer
from fuser.ir.sizes import all_of, compute, known, product, times
from fuser.segmentation.recomputation import is_long_cat
from fuser.sequencing.liveness import Liveness, is_work

# Up to this many elements, a launch costs more than one thread's work on them: on a CPU, which has
# lanes, and on a GPU.
_SMALL, _SMALL_ON_GPU = 512, 64
# On a CPU, a turn that has threads beside it may take on this many.
_MODEST = 65536
# Up to this many multiplications, a product is quicker as code than as a call.
_SMALL_PRODUCT = 16384


class Policy:
    """Sizes that only the call tells are judged by that call, under guards."""

    def __init__(self, fusion: Fusion, evaluate: Evaluate, is_gpu: bool) -> None:
        self.liveness, self.ranges = Liveness(fusion), Ranges(fusion.flow)
        self.versions, self.is_gpu, self._evaluate = Versions(fusion), is_gpu, evaluate
        self._independence = Independence(fusion, self.ranges, self.versions)
        self._small = _SMALL_ON_GPU if is_gpu else _SMALL
        self._obstacles: dict[flow.Loop, str | None] = {}
        self.assume = Assumptions(evaluate)
        # Loops that seemed to suit a kernel, and why they did not.
        self.refused: dict[flow.Loop, str] = {}
        loops = (s for s in flow.statements(fusion.flow) if isinstance(s, flow.Loop))
        repeated = dict.fromkeys(tensor for loop in loops for tensor, _ in self._work(loop))
        self.products_as_code = set(filter(self._is_code, filter(is_product, repeated)))

    def _is_code(self, tensor: TensorView) -> bool:
        shape, subject = product_space(tensor), f"the product at {tensor.where}"
        if tensor.dtype is DataType.Bool:
            return False
        # With a vector, memory sets the pace, and code can fuse what a library cannot.
        has_vector = sum(size is not ONE for size in shape) <= 2
        return has_vector or self._holds(self._at_most(shape, _SMALL_PRODUCT), subject)

    def _at_most(self, shape: Sequence[Scalar], limit: int) -> Scalar:
        """The condition that no turn has more elements."""
        sizes = [size for size in map(self.ranges.most, shape) if size]
        if len(sizes) < len(shape):
            return FALSE
        # No product is taken of a factor that is large, so none wraps.
        parts = itertools.accumulate(sizes, times)
        return all_of(*(compute("le", size, limit) for size in dict.fromkeys((*sizes, *parts))))

    def _holds(self, is_small: Scalar, subject: str) -> bool:
        return self.assume.holds(is_small, subject, "small")

    def _long_axes(self, shape: Sequence[Scalar]) -> int:
        """How many axes may be long. Those of fixed size count as one, if long together."""
        fixed = [size for size in map(known, shape) if size is not None]
        return len(shape) - len(fixed) + (math.prod(fixed) > self._small)

    def private_length(self, shape: Sequence[Scalar], loop: flow.Loop) -> Scalar | None:
        """The room for an array that each of a kernel's threads has, if there can be one."""
        sizes = [size for size in map(self.ranges.most, shape) if size]
        if len(sizes) < len(shape):
            return None
        most, limit = product(sizes), 4 * self._small
        if not self.is_gpu:
            return most
        fits = self._holds(self._at_most(shape, limit), f"an array of the loop at {loop.where}")
        return None if not fits else integer(limit) if known(most) is None else most

    def obstacle(self, loop: flow.Loop) -> str | None:
        if loop not in self._obstacles:
            self._obstacles[loop] = self._independence.obstacle(loop)
        return self._obstacles[loop]

    def objection(self, loop: flow.Loop) -> str | None:
        """Why the loop cannot be one kernel, in plain words."""
        if loop in self.refused:
            return self.refused[loop]
        is_serial = self.obstacle(loop) is not None
        for s in flow.statements((loop,)):
            if _changing_extents(s):
                return "the size of a carried tensor changes"
            if is_serial and isinstance(s, flow.Loop) and self._deserves_threads(s):
                return f"the loop at {s.where} has turns enough for threads"
        limit = self._small if is_serial or self.is_gpu else _MODEST
        doubts: dict[Scalar, str] = {}
        for tensor, shape in self._work(loop):
            subject = f"{op_name(tensor)} at {tensor.where}"
            is_call = isinstance(tensor.op, Call) and tensor not in self.products_as_code
            if is_call or is_long_cat(tensor):
                return f"{subject} is a step of its own"
            if self._long_axes(shape) > (not is_serial):
                doubts.setdefault(self._at_most(shape, limit), subject)
        if self._holds(all_of(*doubts), f"each array of the loop at {loop.where}"):
            return None
        large = (c for c in doubts if c is not TRUE and not (self._evaluate and self._evaluate(c)))
        return f"{doubts[next(large)]} may be large enough for threads"

    def _deserves_threads(self, loop: flow.Loop) -> bool:
        """On a CPU, lanes alone serve an innermost loop: its turns may be too few for a launch."""
        turns = known(compute("sub", loop.stop, loop.start))
        if self.obstacle(loop) or (turns is not None and turns <= 8):
            return False
        return self.is_gpu or any(isinstance(s, flow.Loop) for s in flow.statements(loop.body))

    def _work(self, loop: flow.Loop) -> Iterator[tuple[TensorView, Sequence[Scalar]]]:
        """Each tensor that a turn computes or copies, and the shape that it loops over."""
        for s in flow.statements((loop,)):
            match s:
                case flow.Compute():
                    for t in filter(is_work, self.liveness.sections.get(s.section, ())):
                        axes = t.root if isinstance(t.op, Reduce) else t.logical
                        yield t, product_space(t) if is_product(t) else [a.extent for a in axes]
                case flow.Update():
                    yield s.target, s.target.shape
                case flow.Scattered():
                    assert isinstance(s.result.op, Scatter)
                    yield s.result, s.result.producers[1].shape
                case flow.Loop():
                    for carry in s.carries:
                        if isinstance(carry.next, TensorView) and not self.versions.is_updated(
                            carry
                        ):
                            yield carry.next, carry.next.shape


def _changing_extents(s: flow.Statement) -> list[Scalar]:
    given = [c.inner for c in s.carries] if isinstance(s, flow.Loop) else []
    given += [choice.final for choice in s.choices] if isinstance(s, flow.Branch) else []
    return [size for t in given if isinstance(t, TensorView) for size in t.shape if size in given]
