"""Times the forms of a product. The disk cache keeps the winner, so later runs round alike."""

from __future__ import annotations

import ctypes
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from fuser.frontends.torch_backend.products.forms import (
    EAGER,
    Product,
    ProductForm,
    forms_for,
)
from fuser.runtime.building.cache import Cache, make_key
from fuser.runtime.process.interruptions import ignoring

Clock = Callable[[], float]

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
# If a thread ran for less of the time than this, other programs had the cores.
_UNDISTURBED = 0.85


class Timer:
    """`weight_bytes` is how much a graph reads between two uses of one weight."""

    def __init__(self, weight_bytes: int) -> None:
        self._bytes = min(weight_bytes, _MOST_MEMORY)
        self._memories: dict[torch.dtype, torch.Tensor] = {}
        self._winners: dict[Product, ProductForm] = {}
        # For the report.
        self.notes: list[str] = []

    def fastest(self, product: Product) -> ProductForm:
        if product not in self._winners:
            self._winners[product] = self._find(product)
        return self._winners[product]

    def _find(self, product: Product) -> ProductForm:
        cache, forms = Cache.current(), {form.name: form for form in forms_for(product)}
        entry = f"products/{make_key(repr(product), list(forms), _circumstances())}"
        if len(forms) == 1:
            return EAGER
        if name := cache.read(entry):
            return forms[name.decode()]
        with unset_fake_temporarily(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            part, memory = _shrunk(product), self._memory(product.dtype)
            winner, is_fair = _race(part, list(forms.values()), memory, time.perf_counter)
        if is_fair:
            cache.write(entry, winner.name.encode())
            return winner
        # The next run may have the cores, so this answer is not kept.
        with ThreadPoolExecutor(1) as pool:
            winner = pool.submit(_race_alone, part, list(forms.values()), memory).result()
        shapes = f"[{product.rows}, {product.depth}] @ [{product.depth}, {product.columns}]"
        self.notes.append(
            f"Other programs held the cores, so {shapes} was timed on one thread. "
            f"Its form: {winner.name}."
        )
        return winner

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
    """Halve the longest sides."""
    sizes = {side: getattr(product, side) for side in ("rows", "depth", "columns")}
    while True:
        weights = sizes["depth"] * sizes["columns"]
        if weights <= _MOST_WEIGHTS and weights * sizes["rows"] <= _MOST_WORK:
            return product._replace(**sizes)
        sides = list(sizes)[weights > _MOST_WEIGHTS :]
        longest = max(sides, key=sizes.__getitem__)
        sizes[longest] //= 2


def _race_alone(
    product: Product, forms: Sequence[ProductForm], memory: torch.Tensor
) -> ProductForm:
    """On a thread of its own. With no other to wait for, its CPU time ignores other programs."""
    torch.get_num_threads()  # PyTorch sets a thread's count at first use, and not again
    # Unlike `torch.set_num_threads`, these concern only the calling thread.
    libraries = ctypes.CDLL(torch._C.__file__)
    for name in ("omp_set_num_threads", "MKL_Set_Num_Threads_Local"):
        if hasattr(libraries, name):
            getattr(libraries, name)(1)
    return _race(product, forms, memory, time.thread_time)[0]


def _race(
    product: Product, forms: Sequence[ProductForm], memory: torch.Tensor, clock: Clock
) -> tuple[ProductForm, bool]:
    """The winner, and whether each thread had a core throughout."""
    ones = functools.partial(torch.ones, dtype=product.dtype, device="cpu")
    x = _matrix(ones(product.rows * product.depth), product.rows, product.x_transposed)
    bias = ones(product.columns) if product.has_bias else None
    weights = _weights(product, memory)
    for form in forms:
        _seconds(form, x, next(weights), bias, clock)  # a library may generate code for a new shape

    times: dict[ProductForm, list[float]] = {form: [] for form in forms}
    start_waiting, start, start_running = _waiting(), clock(), time.thread_time()
    for rounds in range(1, _MOST_ROUNDS + 1):
        for form, each in times.items():
            each.append(_seconds(form, x, next(weights), bias, clock))
        if rounds == 2:
            limit = _HOPELESS * min(map(min, times.values()))
            times = {form: each for form, each in times.items() if min(each) <= limit}
        elapsed = clock() - start
        if len(times) == 1 or (rounds >= _FEWEST_ROUNDS and elapsed > _SECONDS):
            break
    is_fair = time.thread_time() - start_running >= _UNDISTURBED * elapsed
    # This thread may have run only to spin, while another waited for a core.
    is_fair &= elapsed >= _UNDISTURBED * (elapsed + _waiting() - start_waiting)
    return min(times, key=lambda form: statistics.median(times[form]) * _handicap(form)), is_fair


def _waiting() -> float:
    """How many seconds the threads of this process have spent ready to run, but with no core."""
    total = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with ignoring(OSError):  # the thread has ended
            total += int(path.read_text().split()[1])
    return total / 1e9


def _handicap(form: ProductForm) -> float:
    """Near ties go to eager's form, and then to one that leaves nothing to finish."""
    return _CLEAR_WIN ** ((form is not EAGER) + (form.finish is not None))


def _matrix(elements: torch.Tensor, rows: int, transposed: bool) -> torch.Tensor:
    return elements.view(-1, rows).t() if transposed else elements.view(rows, -1)


def _weights(product: Product, memory: torch.Tensor) -> Iterator[torch.Tensor]:
    size = product.depth * product.columns
    for start in itertools.cycle(range(0, len(memory) - size + 1, size)):
        yield _matrix(memory[start : start + size], product.depth, product.w_transposed)


def _seconds(
    form: ProductForm, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, clock: Clock
) -> float:
    """Views are left out, since the wrapper makes them far quicker than this does."""
    seconds = 0.0

    def op(target: Any, *arguments: Any, **keywords: Any) -> Any:
        nonlocal seconds
        start = clock()
        value = target(*arguments, **keywords)
        seconds += 0 if target.is_view else clock() - start
        return value

    y = form.multiply(op, x, w, bias)
    if form.finish and y.nbytes >= _FREE_BYTES:
        start = clock()
        y.clone()
        seconds += _FINISH_COPIES * (clock() - start)
    return seconds
