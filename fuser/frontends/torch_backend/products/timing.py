"""Times the forms of a product. The disk cache keeps the winner, so later runs round alike."""

from __future__ import annotations

import functools
import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from fuser.frontends.torch_backend.products.forms import EAGER, Form, Product, forms_for
from fuser.runtime.cache import Cache, make_key

# A larger product is timed on a part of this many multiply-adds and weights.
_MOST_WORK = 1 << 29
_MOST_WEIGHTS = 1 << 22
# Weights that take turns through this much memory are out of the caches when they are read.
_MOST_MEMORY = 1 << 27
_FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS = 5, 25, 0.05
# Between a model's products, a kernel that finishes one costs about this many copies of it here.
_FINISH_COPIES = 4
# Finishing a smaller result adds nothing to the fusion that reads it.
_FREE_BYTES = 1 << 16
# How many times faster a form must be than a simpler one.
_CLEAR_WIN = 1.04
# After two rounds, a form that is this many times slower than the best drops out.
_HOPELESS = 1.5
# If this thread ran for less of the time than this, other programs had the cores.
_UNDISTURBED = 0.85


class Timer:
    """`weight_bytes` is how much a graph reads between two uses of one weight."""

    def __init__(self, weight_bytes: int) -> None:
        self._bytes = min(weight_bytes, _MOST_MEMORY)
        self._memories: dict[torch.dtype, torch.Tensor] = {}
        self._winners: dict[Product, Form] = {}

    def fastest(self, product: Product) -> Form:
        if product not in self._winners:
            self._winners[product] = self._find(product)
        return self._winners[product]

    def _find(self, product: Product) -> Form:
        cache, forms = Cache.current(), {form.name: form for form in forms_for(product)}
        entry = f"products/{make_key(repr(product), list(forms), _circumstances())}"
        if name := cache.read(entry):
            return forms[name.decode()]
        with unset_fake_temporarily(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            winner = _race(_shrunk(product), list(forms.values()), self._memory(product.dtype))
        if winner:
            cache.write(entry, winner.name.encode())
        return winner or EAGER

    def _memory(self, dtype: torch.dtype) -> torch.Tensor:
        if dtype not in self._memories:
            count = self._bytes // dtype.itemsize
            self._memories[dtype] = torch.ones(count, dtype=dtype, device="cpu")
        return self._memories[dtype]


def _circumstances() -> list[object]:
    precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    return [_processor(), torch.__version__, torch.get_num_threads(), precision]


@functools.cache
def _processor() -> list[str]:
    """A home folder may be shared by machines of several kinds."""
    lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    return [line for line in lines if line.startswith(("model", "flags", "CPU ", "Features"))]


def _shrunk(product: Product) -> Product:
    """Halve the longest sides. What the threads divided, they still divide."""
    threads = torch.get_num_threads()
    sizes = {side: getattr(product, side) for side in ("rows", "depth", "columns")}
    while True:
        weights = sizes["depth"] * sizes["columns"]
        if weights <= _MOST_WEIGHTS and weights * sizes["rows"] <= _MOST_WORK:
            return product._replace(**sizes)
        sides = list(sizes)[weights > _MOST_WEIGHTS :]
        longest = max(sides, key=sizes.__getitem__)
        half = sizes[longest] // 2
        sizes[longest] = half - half % threads or half


def _race(product: Product, forms: Sequence[Form], memory: torch.Tensor) -> Form | None:
    """None if the machine was too busy to tell."""
    ones = functools.partial(torch.ones, dtype=product.dtype, device="cpu")
    x = _matrix(ones(product.rows * product.depth), product.rows, product.x_transposed)
    bias = ones(product.columns) if product.has_bias else None
    weights = _weights(product, memory)
    for form in forms:
        _seconds(form, x, next(weights), bias)  # a library may generate code for a new shape

    times: dict[Form, list[float]] = {form: [] for form in forms}
    start, start_running = time.perf_counter(), time.thread_time()
    for rounds in range(1, _MOST_ROUNDS + 1):
        for form, each in times.items():
            each.append(_seconds(form, x, next(weights), bias))
        if rounds == 2:
            limit = _HOPELESS * min(map(min, times.values()))
            times = {form: each for form, each in times.items() if min(each) <= limit}
        elapsed = time.perf_counter() - start
        if len(times) == 1 or (rounds >= _FEWEST_ROUNDS and elapsed > _SECONDS):
            break
    if time.thread_time() - start_running < _UNDISTURBED * elapsed:
        return None
    return min(times, key=lambda form: statistics.median(times[form]) * _handicap(form))


def _handicap(form: Form) -> float:
    """Near ties go to eager's form, and then to one that leaves nothing to finish."""
    return _CLEAR_WIN ** ((form is not EAGER) + (form.finish is not None))


def _matrix(elements: torch.Tensor, rows: int, transposed: bool) -> torch.Tensor:
    return elements.view(-1, rows).t() if transposed else elements.view(rows, -1)


def _weights(product: Product, memory: torch.Tensor) -> Iterator[torch.Tensor]:
    size = product.depth * product.columns
    for start in itertools.cycle(range(0, len(memory) - size + 1, size)):
        yield _matrix(memory[start : start + size], product.depth, product.w_transposed)


def _seconds(form: Form, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None) -> float:
    """Views are left out, since the wrapper makes them far quicker than this does."""
    seconds = 0.0

    def op(target: Any, *arguments: Any, **keywords: Any) -> Any:
        nonlocal seconds
        start = time.perf_counter()
        value = target(*arguments, **keywords)
        seconds += 0 if target.is_view else time.perf_counter() - start
        return value

    y = form.multiply(op, x, w, bias)
    if form.finish and y.nbytes >= _FREE_BYTES:
        start = time.perf_counter()
        y.clone()
        seconds += _FINISH_COPIES * (time.perf_counter() - start)
    return seconds
