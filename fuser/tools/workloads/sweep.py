"""The sweep: small programs that between them use every op, dtype and kind of kernel.

diff-bench compares their results, so that a fault outside the timed workloads shows too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import fuser
from fuser import DataType
from fuser.ops.table import OPS, TypeRule
from fuser.tools.workloads.workload import Array

_ROWS, _COLUMNS = 37, 45
_MATRIX = (_ROWS, _COLUMNS)
_DTYPES = [dtype for dtype in DataType if dtype not in (DataType.Index, DataType.Null)]


@dataclass(frozen=True)
class Check:
    # Takes the definition and its input tensors, and yields the outputs.
    program: Callable[..., Iterator[Any]]
    make_inputs: Callable[[np.random.Generator], list[Array]]

    def call(self) -> tuple[fuser.FusionDefinition, list[Array]]:
        inputs = self.make_inputs(np.random.default_rng(0))
        with fuser.FusionDefinition() as fd:
            tensors = [
                fd.define_tensor([-1] * x.ndim, dtype=DataType(x.dtype.name)) for x in inputs
            ]
            for output in self.program(fd, *tensors):
                fd.add_output(output)
        return fd, inputs


def _varied(rng: np.random.Generator, dtype: str, count: int = 999) -> Array:
    """Small whole numbers and halves, ordinary ones, and those of any size."""
    kind = DataType(dtype)
    if kind.is_complex:
        parts = (_varied(rng, kind.real.value, count).clip(-3, 3) for _ in range(2))
        return np.asarray(next(parts) + 1j * next(parts), dtype)
    if kind is DataType.Bool:
        return rng.random(count) < 0.5
    if kind.is_integer:
        bits = rng.integers(0, 256, count * kind.itemsize, np.uint8).view(dtype)
        limits = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
        pools = [bits, bits >> 4 * kind.itemsize, rng.integers(-3, 9, count), limits]
    else:
        reach = 1080 if kind is DataType.Double else 150
        powers = (rng.integers(-most, most, count) for most in (1, 4, 8, 24, reach))
        with np.errstate(over="ignore"):
            pools = [np.ldexp(rng.uniform(-1, 1, count), each) for each in powers]
        pools.append(rng.integers(-8, 9, count) / 2)
    with np.errstate(over="ignore"):
        mixed = np.concatenate([np.resize(pool, count // 3).astype(kind.numpy) for pool in pools])
    return rng.permutation(mixed)[:count]


def _vectors(*dtypes: str) -> Callable[[np.random.Generator], list[Array]]:
    return lambda rng: [_varied(rng, dtype) for dtype in dtypes]


def _matrices(*dtypes: str) -> Callable[[np.random.Generator], list[Array]]:
    """Eighths, which tie often."""

    def make(rng: np.random.Generator, dtype: DataType) -> Array:
        values = rng.integers(-20, 21, _MATRIX)
        return (values / 8 if dtype.real.is_float else values).astype(dtype.numpy)

    return lambda rng: [make(rng, DataType(dtype)) for dtype in dtypes]


def _every_op(fd: Any, x: Any, y: Any) -> Iterator[Any]:
    for op in OPS.values():
        if op.public and x.dtype().category in op.accepts and op.name != "segment_set":
            operands = (x == y, x, y) if op.rule is TypeRule.WHERE else (x, y)[: op.arity]
            yield getattr(fd.ops, op.name)(*operands)


def _constant_operands(fd: Any, x: Any, n: Any) -> Iterator[Any]:
    yield from (fd.ops.pow(x, power) for power in (2, 3, 4, -1, -2, 0.5, -0.5, 1.5, 2.5))
    yield from (fd.ops.exp(-fd.ops.abs(x)), 0 - x, x * 1, x + 0, x / 4, fd.ops.clamp(x, -1, 2))
    for divide in (fd.ops.div, fd.ops.mod, fd.ops.floor_divide, fd.ops.remainder):
        yield from (divide(n, 8), divide(n, -7))
    yield from (n < 2**32, n << 3, n >> 3, fd.ops.pow(n, 3))


def _casts(fd: Any, *tensors: Any) -> Iterator[Any]:
    for x in tensors:
        # A float that no integer type holds has no set result.
        is_float = x.dtype().is_float
        small = fd.ops.where(fd.ops.abs(x) < 127, x, 0.0) if is_float else x
        for dtype in _DTYPES:
            source = fd.ops.abs(small) if is_float and dtype.is_unsigned else small
            yield fd.ops.cast(source if dtype.is_integer else x, dtype)


def _widening(fd: Any, *tensors: Any) -> Iterator[Any]:
    yield from (fd.ops.cast(x, DataType.Float) for x in tensors)


def _reductions(fd: Any, x: Any, *, dims: list[int]) -> Iterator[Any]:
    ops = fd.ops
    yield from (reduce(x, dims) for reduce in (ops.sum, ops.max, ops.min, ops.argmax, ops.argmin))
    yield ops.max(x > 2, dims)
    yield ops.prod(ops.where(x < 0, -1, 1), dims)


def _normalized(fd: Any, x: Any, *, dims: list[int]) -> Iterator[Any]:
    variance, mean = fd.ops.var_mean(x, dims, correction=0, keepdim=True)
    yield (x - mean) * fd.ops.rsqrt(variance + 1.0)


def _scans(fd: Any, x: Any, *, dim: int) -> Iterator[Any]:
    yield from (scan(x, dim) for scan in (fd.ops.cumsum, fd.ops.cummax, fd.ops.cummin))
    yield fd.ops.cumprod(fd.ops.where(x < 0, -1, 1), dim)


def _pieces(fd: Any, x: Any, y: Any) -> Iterator[Any]:
    yield fd.ops.pad(x, [2, 3, 1, 0], 7.0) * 2
    yield fd.ops.cat([x, -y, x[:, 1:]], 1) + 1
    yield fd.ops.cat([x, y], 0) + 1


def _views(fd: Any, x: Any, y: Any) -> Iterator[Any]:
    yield x[::-1, ::-1] + fd.ops.triu(y, 1)
    yield x[1::2, ::3] * 2
    flat = fd.ops.reshape(fd.ops.permute(x, [1, 0]), [-1])
    yield flat + fd.ops.cast(fd.ops.iota(flat.size(0), 5, 3), DataType.Float)


def _stacked(fd: Any, x: Any, y: Any) -> Iterator[Any]:
    yield fd.ops.cat([each[:, :, None] for each in (x, y, x - y)], 2)


def _channels(fd: Any, image: Any) -> Iterator[Any]:
    red, green, blue = (fd.ops.cast(image[:, n], DataType.Float) for n in range(3))
    yield red + 2 * green + 4 * blue


def _transposes(fd: Any, *tensors: Any) -> Iterator[Any]:
    yield from (fd.ops.stride_order(fd.ops.permute(x, [1, 0]), [1, 0]) for x in tensors)


def _strided(rng: np.random.Generator) -> list[Array]:
    x = rng.standard_normal((2 * _ROWS, 3 * _COLUMNS), np.float32)
    return [x[::2, ::3], x[:_ROWS, :_COLUMNS], np.broadcast_to(x[0, :_COLUMNS], _MATRIX)]


def _sum_of_three(fd: Any, x: Any, y: Any, z: Any) -> Iterator[Any]:
    yield from (x - y * z, fd.ops.max(x - y, [1]))


def _indexed(rng: np.random.Generator) -> list[Array]:
    indices = rng.integers(0, _ROWS, _MATRIX), rng.integers(0, _ROWS, _ROWS, np.int32)
    return [*_matrices("float32", "float32")(rng), *indices]


def _lookups(fd: Any, x: Any, y: Any, each: Any, rows: Any) -> Iterator[Any]:
    yield fd.ops.take_along_axis(x, each, 1) + y
    yield fd.ops.index_select(x, rows, 0) - y


def _scatters(fd: Any, x: Any, y: Any, each: Any, rows: Any) -> Iterator[Any]:
    yield fd.ops.scatter(x + y, each, y * 2 + fd.ops.cast(each, DataType.Float), 1)
    yield fd.ops.index_put_accumulate(x, rows, y + fd.ops.cast(rows[:, None], DataType.Float))


def _in_place(fd: Any, x: Any, y: Any) -> Iterator[Any]:
    fd.add_output(x[::-1] + y, x)
    fd.add_output(y * 2, y)
    yield x - y


def _random(fd: Any, x: Any) -> Iterator[Any]:
    for draw, dtype in ((fd.ops.uniform, DataType.Double), (fd.ops.normal, DataType.Float)):
        yield draw(0.5, 2.0, x.shape(), dtype=dtype, rng_seed=7, rng_offset=3)


def _libraries(fd: Any, x: Any) -> Iterator[Any]:
    yield fd.ops.matmul(x + 1, fd.ops.permute(x, [1, 0])) * 2
    yield fd.ops.argsort(x, 1, descending=True)


def _recurrence(fd: Any, x: Any) -> Iterator[Any]:
    def step(t: Any, level: Any, y: Any) -> Any:
        level = level * 0.5 + x[t]
        return level, y.at[t].set(level)

    yield fd.ops.for_loop(0, x.size(0), step, [0.0, x])[1]


def _independent_turns(fd: Any, x: Any) -> Iterator[Any]:
    def halve(value: Any, count: Any) -> Any:
        return fd.ops.cond(value > 8, lambda: value / 4, lambda: value / 2), count + 1

    def turn(i: Any, y: Any) -> Any:
        value, count = fd.ops.while_loop(lambda v, n: (v > 1) & (n < 9), halve, [x[i], 0.0])
        return y.at[i].set(value + count)

    yield fd.ops.for_loop(0, x.size(0), turn, x)


def _stencil(fd: Any, x: Any) -> Iterator[Any]:
    yield fd.ops.for_loop(0, 3, lambda _, u: u.at[1:-1].set(u[:-2] + u[2:]), x)


def _signal(rng: np.random.Generator) -> list[Array]:
    return [rng.integers(-99, 99, 999) / 4]


_OP_DTYPES = ("float32", "float64", "complex64", "int32", "int64", "uint8", "uint64", "bool")
_NARROW = ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8", "int16", "uint16")
_ONE, _TWO = _matrices("float32"), _matrices("float32", "float32")

_CHECKS = {
    **{f"ops_{dtype}": Check(_every_op, _vectors(dtype, dtype)) for dtype in _OP_DTYPES},
    "constant_operands": Check(_constant_operands, _vectors("float32", "int32")),
    "float_casts": Check(_casts, _vectors("float32", "float64")),
    "integer_casts": Check(_casts, _vectors("int64", "uint32")),
    "widening_casts": Check(_widening, _vectors(*_NARROW, "uint64", "bool")),
    "row_reductions": Check(partial(_reductions, dims=[1]), _ONE),
    "column_reductions": Check(partial(_reductions, dims=[0]), _ONE),
    "whole_reductions": Check(partial(_reductions, dims=[0, 1]), _matrices("float64")),
    "integer_reductions": Check(partial(_reductions, dims=[1]), _matrices("int32")),
    "column_norm": Check(partial(_normalized, dims=[0]), _ONE),
    "row_norm": Check(partial(_normalized, dims=[1]), _matrices("float64")),
    "row_scans": Check(partial(_scans, dim=1), _ONE),
    "column_scans": Check(partial(_scans, dim=0), _ONE),
    "pads_and_cats": Check(_pieces, _TWO),
    "views": Check(_views, _TWO),
    "stack": Check(_stacked, _TWO),
    "channels": Check(_channels, lambda rng: [rng.integers(0, 256, (999, 3), np.uint8)]),
    "transposes": Check(_transposes, _matrices("uint8", "float16", "float64")),
    "strides": Check(_sum_of_three, _strided),
    "lookups": Check(_lookups, _indexed),
    "scatters": Check(_scatters, _indexed),
    "in_place": Check(_in_place, _TWO),
    "random": Check(_random, _ONE),
    "library_calls": Check(_libraries, _ONE),
    "recurrence": Check(_recurrence, _signal),
    "independent_turns": Check(_independent_turns, _signal),
    "stencil": Check(_stencil, _ONE),
}
SWEEP = {f"sweep/{name}": check for name, check in _CHECKS.items()}
