"""Differentiates the fuzzers' programs, in float64, and judges each gradient in two ways.

PyTorch judges every element, ties included, unless its own answer is not finite. Finite differences
judge one direction, unless the program has a kink or a jump there.
"""

import contextlib
import dataclasses
import random
import warnings
from collections import Counter
from unittest import mock

import numpy as np
import torch

import fuser
from fuser import DataType
from fuser.autodiff import loops
from fuser.errors import InputError, NoDerivativeError
from fuser.frontends.dsl.backward import differentiated
from fuser.frontends.dsl.definition import fusion_of
from fuser.ir import reference
from fuser.ir.nodes import Result
from tests.fuzz import draft, eager, flows, generate
from tests.gradients.in_torch import Run, TooLong
from tests.jit.against_numpy import interpreted
from tests.jit.generated.writing import PRELUDE, Writer

_STEP = 1e-6


class _Draft(draft.Draft):
    def __init__(self, rng, *args):
        super().__init__(rng, *args)
        self._dtypes, self._is_huge = [DataType.Double] * 9 + [DataType.Int], False
        self._styles = rng.choice([["normal"], ["positive"], ["positive"], ["normal", "whole"]])


def straight_line(seed):
    """A definition, the inputs of some calls, and its source."""
    doubles = [DataType.Double]
    dtypes = [*doubles * 3, DataType.Int, DataType.Bool]
    rows = [row for row in generate._ROWS if row.name not in ("stop_gradient", "imag", "complex")]
    with mock.patch.multiple(generate, Draft=_Draft, FLOATS=doubles, DTYPES=dtypes, _ROWS=rows):
        program = generate.generate(seed)
    return program.define(), [program.inputs(call) for call in (0, 1)], program.script()


def with_loops(seed):
    """Its first call has whole numbers, and so many ties. The others have none."""
    program = dataclasses.replace(flows.generate(seed), dtype="float64", is_static=False)
    calls = [
        program.inputs(call) for call in (program.calls[0], program.calls[0], program.calls[-1])
    ]
    rng = np.random.default_rng(seed)
    for call in calls[1:]:
        call[:-3] = [np.asarray(x + rng.uniform(-0.4, 0.4, x.shape)) for x in call[:-3]]
    return program.define(), calls, program.source()


def short_tapes(seed):
    """Most loops then run in chunks."""
    return mock.patch.object(loops, "TAPE_BYTES", 0) if seed % 2 else contextlib.nullcontext()


def _assert_close(ours, theirs, scale, what):
    known = np.isfinite(theirs)
    error = np.abs(np.asarray(ours)[known] - theirs[known])
    if ours.shape != theirs.shape or not np.all(error <= 1e-8 * scale):
        raise AssertionError(f"{what} is\n{ours}\nand in PyTorch\n{theirs}")


def _in_torch(outputs, given, wrt, **options):
    pairs = [(y, g) for y, g in zip(outputs, given, strict=True) if y.requires_grad]
    if not pairs:
        return [torch.zeros_like(x) for x in wrt]
    ys, gs = zip(*pairs, strict=True)
    return torch.autograd.grad(ys, wrt, gs, materialize_grads=True, retain_graph=True, **options)


def _compare(ours, theirs, what):
    theirs = [each.numpy(force=True) for each in theirs]
    # At a pole of lgamma, PyTorch divides by the rounding error of a sine.
    theirs = [
        np.where(np.isinf(a) & (abs(b) > 1e28), a, b) for a, b in zip(ours, theirs, strict=True)
    ]
    scale = max(np.abs(each[np.isfinite(each)]).max(initial=1) for each in theirs)
    for number, pair in enumerate(zip(ours, theirs, strict=True)):
        _assert_close(*pair, scale, f"{what} {number}")
    return any(np.isfinite(each).all() and each.any() for each in theirs)


def check_slope(function, slope):
    """`function` takes a step. Gives False if it is not smooth enough there to judge."""
    with np.errstate(all="ignore"):
        far_left, left, middle, right, far_right = (function(n * _STEP) for n in range(-2, 3))
        near, far = (right - left) / (2 * _STEP), (far_right - far_left) / (4 * _STEP)
        room = 1e-5 * max(abs(near), 1)
        bends = abs(right - 2 * middle + left) / _STEP, abs(far - near), abs(middle) * 1e-14 / _STEP
        if not all(each < room for each in bends):
            return False
    if not abs(slope - near) < 10 * room:
        raise AssertionError(f"The slope is {slope}, and by finite differences {near}.")
    return True


def _is_plain(fusion):
    """Its floats are doubles, so that finite differences can see them change."""
    dtypes = {tensor.dtype for tensor in fusion.tensors()}
    return not any(d.is_complex or (d.is_float and d is not DataType.Double) for d in dtypes)


def check_definition(fd, calls, seed, compiled):
    """Gives a count of what was judged."""
    if isinstance(fd, eager.Refused):
        return Counter()
    fusion, counts = fusion_of(fd), Counter()
    outputs, rng = differentiated(fusion), np.random.default_rng(seed)
    wrt = [n for n, x in enumerate(fusion.inputs) if x.dtype.is_float]
    wrt = [n for n in wrt if rng.random() < 0.85] or wrt
    if not wrt or not outputs or not _is_plain(fusion):
        return counts
    pure = dataclasses.replace(fusion, results=tuple(map(Result, outputs)), writes=())
    loose = dataclasses.replace(pure, checks=())
    is_split, is_twice = seed % 4 < 2, seed % 5 == 0
    with short_tapes(seed):
        forward, backward = fd.vjp(wrt) if is_split else (None, fd.backward(wrt))
        second = fd.backward(wrt).backward(wrt) if is_twice else None
    for inputs in calls:
        try:
            oracle = Run(pure, inputs)
            _run(False, fd, inputs)  # sizes may disagree in an op that nothing reads
        except (InputError, TooLong):
            continue
        results, variables = [*map(oracle.value, outputs)], [oracle.inputs[n] for n in wrt]
        given = [np.asarray(rng.standard_normal(y.shape)) for y in results]
        saved = _run(compiled, forward, inputs)[len(fusion.results) :] if forward else []
        found = _run(compiled, backward, inputs, *saved, *given)
        theirs = _in_torch(results, map(torch.tensor, given), variables, create_graph=is_twice)
        counts["torch"] |= _compare(found, theirs, "gradient")

        steps = [np.asarray(rng.standard_normal(np.shape(inputs[n]))) for n in wrt]
        if second:
            again = _run(compiled, second, inputs, *given, *steps)
            theirs = _in_torch(theirs, map(torch.tensor, steps), variables)
            counts["second"] |= _compare(again, theirs, "second gradient")

        def loss(step, inputs=inputs, given=given, steps=steps):
            moved = list(inputs)
            for n, direction in zip(wrt, steps, strict=True):
                value = inputs[n] + step * direction
                moved[n] = np.asarray(value) if isinstance(inputs[n], np.ndarray) else float(value)
            found = reference.evaluate(loose, moved)
            return sum(np.sum(y * g) for y, g in zip(found, given, strict=True))

        slope = sum(np.sum(g * direction) for g, direction in zip(found, steps, strict=True))
        if np.isfinite(slope) and not counts["differences"] and not _has_ties(inputs):
            with contextlib.suppress(InputError):
                counts["differences"] |= bool(slope) and check_slope(loss, slope)
    return counts


def _has_ties(inputs):
    floats = [x for x in inputs if np.asarray(x).dtype.kind == "f" and np.size(x) > 1]
    return any(np.any(x == np.round(x)) or len(np.unique(x)) < np.size(x) for x in floats)


def _run(compiled, fd, inputs, *more):
    """Only what a call writes is copied, so that the others keep their odd strides."""
    fusion = fusion_of(fd)
    written = {write.target.op.position for write in fusion.writes}
    values = [x.copy("K") if n in written else x for n, x in enumerate(inputs)]
    with np.errstate(all="ignore"):
        return (
            fd.execute([*values, *more])
            if compiled
            else reference.evaluate(fusion, [*values, *more])
        )


_LOSS = """
def total(value):
    if isinstance(value, dict):
        return total(value["x"])
    if isinstance(value, (tuple, list)):
        return sum([(n + 1) * total(each) for n, each in enumerate(value)])
    return np.sum(np.sin(value * 0.3))

def loss(a, b, m, x, *rest):
    index, *rest = rest
    return total(function(a, b, m, index, x, *rest)) + total((a, b, m))
"""


def check_python(seed, compiled):
    """A generated function, through `fuser.value_and_grad`."""
    writer = Writer(seed)
    writer._wildness = writer._errors = 0
    source = writer.function()
    code, choices = compile(PRELUDE + source + _LOSS, "<generated>", "exec"), random.Random(seed)
    rng, shapes = np.random.default_rng(seed), [(4,), (4,), (3, 4), ()]
    point, steps = ([rng.uniform(-3, 3, shape) for shape in shapes] for _ in range(2))
    others = choices.randrange(5), choices.choice([0, 1, 2, 3, 3]), choices.random() < 0.3

    def call(wrap, step):
        scope = {"__name__": __name__}
        exec(code, scope)
        *arrays, x = (
            value + step * direction for value, direction in zip(point, steps, strict=True)
        )
        rest = (
            np.array([2, 0, 3, 0]),
            *others[:2],
            scope["State"](),
            others[2],
            None,
            scope["Mode"].UP,
        )
        return wrap(scope["loss"])(*arrays, float(x), *rest)

    with warnings.catch_warnings(action="ignore"), short_tapes(seed):
        try:
            expected = call(lambda loss: loss, 0)
        except Exception:
            return Counter()
        try:
            with contextlib.nullcontext() if compiled else interpreted():
                value, found = call(lambda loss: fuser.value_and_grad(loss, (0, 1, 2, 3)), 0)
        except NoDerivativeError:
            return Counter(refused=1)
        slope = sum(np.sum(g * direction) for g, direction in zip(found, steps, strict=True))
        is_smooth = check_slope(lambda step: call(lambda loss: loss, step), slope)
    if is_smooth:
        np.testing.assert_allclose(value, expected, 1e-9, 1e-9)
    return Counter(differences=is_smooth)


def trial(kind, seed, compiled):
    if kind == "python":
        return check_python(seed, compiled)
    fd, calls, source = {"straight": straight_line, "loops": with_loops}[kind](seed)
    try:
        return check_definition(fd, calls, seed, compiled)
    except Exception as error:
        error.add_note(source)
        raise
