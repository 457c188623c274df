"""Runs a fusion op by op in PyTorch, whose autograd is then the oracle for its backward."""

import math

import numpy as np
import torch

from fuser.ir import flow, nodes, reference
from fuser.ir.nodes import TensorView
from fuser.ir.scalars import ScalarInput, ScalarOp

FUNCTIONS = {
    **dict.fromkeys(("set", "segment_set", "cast"), lambda x: x),
    "stop_gradient": torch.detach,
    "truediv": torch.div,
    "mod": torch.fmod,
    "cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
    "clamp_min": lambda x, low: torch.clamp(x, min=low),
    "clamp_max": lambda x, high: torch.clamp(x, max=high),
    "masked_mul": torch.mul,
    "silu": torch.nn.functional.silu,
    "erfcinv": lambda x: -torch.special.ndtri(x / 2) / math.sqrt(2),
    "floor_divide": lambda a, b: torch.floor_divide(a.detach(), b.detach()),
    # Its next value is the operand's, to any finite difference.
    "nextafter": lambda a, b: a + (torch.nextafter(a, b) - a).detach().nan_to_num(0, 0, 0),
}
_REDUCTIONS = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}
_MOVES = nodes.View | nodes.Pad | nodes.Expand | nodes.Cat | nodes.Gather | nodes.Scatter


class TooLong(Exception):
    pass


def function_of(name):
    return FUNCTIONS.get(name) or getattr(torch, name)


class Run:
    """The reference evaluator gives every value and decision. Floats gain a history."""

    def __init__(self, fusion, inputs, most_steps=1500):
        self._numpy, self._steps = reference.Evaluator(fusion, inputs), most_steps
        self._values = {}
        self.inputs = [
            torch.tensor(np.array(x), dtype=torch.float64, requires_grad=True)
            if declared.dtype.is_float
            else np.asarray(x)
            for declared, x in zip(fusion.inputs, inputs, strict=True)
        ]
        self._sections = {}
        for tensor in fusion.without_dead_code().tensors():
            if not isinstance(tensor.op, nodes.Given):
                self._sections.setdefault(fusion.section_of[tensor], []).append(tensor)
        self._run(fusion.flow or [flow.Compute(0)])

    def value(self, value):
        if value in self._values:
            return self._values[value]
        if not value.dtype.is_float:
            return self._numpy.scalar(value)
        if isinstance(value, ScalarInput):
            return self.inputs[value.position]
        exact = self._numpy.scalar(value)
        if not isinstance(value, ScalarOp):
            return torch.tensor(exact, dtype=torch.float64)
        return self._pointwise(value.op, [*map(self.value, value.operands)], exact)

    def _pointwise(self, name, operands, exact):
        if not any(map(torch.is_tensor, operands)):
            return torch.tensor(exact, dtype=torch.float64)
        return _as(function_of(name)(*map(_tensor, operands)), exact)

    def _compute(self, tensor):
        op, operands = tensor.op, [*map(self.value, tensor.operands)]
        if isinstance(op, nodes.Input):
            return self.inputs[op.position]
        plain = [*map(_plain, operands)]
        exact = self._numpy.compute(tensor, plain)
        if not tensor.dtype.is_float:
            return exact
        if isinstance(op, nodes.Pointwise):
            return self._pointwise(op.name, operands, exact)
        x = operands[0]
        if isinstance(op, nodes.Scatter) and op.accumulate:
            where = reference._positions(tensor, plain[1], op.dim, x.shape)
            where = [torch.tensor(np.array(each)) for each in np.broadcast_arrays(*where)]
            return _as(x.index_put(where, operands[2], accumulate=True), exact)
        if isinstance(op, _MOVES):
            return _moved(operands, lambda places: self._numpy.apply(tensor, places))
        if isinstance(op, nodes.Reduce):
            dims = [dim for dim, axis in enumerate(tensor.root) if axis.is_reduction]
            if not x.numel():
                return torch.tensor(exact)
            if op.name == "prod":
                return _as(
                    x.movedim(dims, [*range(-len(dims), 0)]).flatten(-len(dims)).prod(-1), exact
                )
            return _as(_REDUCTIONS[op.name](x, dims), exact)
        if isinstance(op, nodes.Scan):
            found = getattr(torch, f"cum{op.name}")(x, op.dim)
            return _as(found if torch.is_tensor(found) else found.values, exact)
        return _as(
            {"matmul": torch.matmul, "linear": torch.nn.functional.linear}[op.name](*operands),
            exact,
        )

    def _give(self, pairs):
        given = {target: self.value(source) for target, source in pairs}
        self._numpy.bind(
            {t: _plain(v).item() for t, v in given.items() if not isinstance(t, TensorView)}
        )
        self._values |= given

    def _run(self, statements):
        for s in statements:
            self._steps -= 1
            if self._steps < 0:
                raise TooLong
            match s:
                case flow.Compute():
                    for tensor in self._sections.get(s.section, ()):
                        self._values[tensor] = self._compute(tensor)
                case flow.Require(check) if not self.value(check.condition):
                    raise reference.InputError(check.message)
                case flow.Item():
                    self._give([(s.variable, s.tensor)])
                case flow.Update():
                    self._values[s.result] = self._update(s)
                case flow.Exit() if not self.value(s.goes_on):
                    return False
                case flow.Loop():
                    self._loop(s)
                case flow.Branch():
                    taken = bool(self.value(s.condition))
                    self._run(s.then if taken else s.otherwise)
                    self._give([(c.final, c.then if taken else c.otherwise) for c in s.choices])
        return True

    def _update(self, s):
        def stored(places):
            base = np.array(places[0])
            self._numpy.store_in(base, places[1], s.base, s.target)
            return base

        operands = [self.value(s.base), self.value(s.values)]
        return _moved(operands, stored) if s.base.dtype.is_float else stored(operands)

    def _loop(self, loop):
        start, stop = int(self.value(loop.start)), int(self.value(loop.stop))
        self._give([(carry.inner, carry.initial) for carry in loop.carries])
        for index in range(start, stop if loop.counter else 10**9):
            self._numpy.bind({loop.counter: index} if loop.counter else {})
            if not self._run(loop.body):
                break
            self._give([(carry.inner, carry.next) for carry in loop.carries])
        self._give([(carry.final, carry.inner) for carry in loop.carries])


def _plain(value):
    return value.detach().numpy() if torch.is_tensor(value) else value


def _tensor(value):
    return value if torch.is_tensor(value) else torch.tensor(np.array(value))


def _as(value, exact):
    """With the evaluator's last bits, so that ties are the same on both sides."""
    return _Replaced.apply(value.expand(exact.shape), torch.tensor(np.array(exact, np.float64)))


class _Replaced(torch.autograd.Function):
    @staticmethod
    def forward(_, value, exact):
        return exact.clone()

    @staticmethod
    def backward(_, gradient):
        return gradient, None


def _moved(operands, move):
    """`move` is given each float's place in the place of its value."""
    places, count = [], 0
    for each in operands:
        if torch.is_tensor(each):
            each, count = (
                np.arange(count, count + each.numel()).reshape(each.shape),
                count + each.numel(),
            )
        places.append(each)
    flat = torch.cat([each.reshape(-1) for each in operands if torch.is_tensor(each)])
    chosen = np.array(move(places), np.int64)
    return flat[torch.from_numpy(chosen.ravel())].reshape(chosen.shape)
