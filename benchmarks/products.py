"""Time programs with matrix products against their peers, and print the table of docs/products.md.

python -m benchmarks.products [--eager] [WORD ...]    only the programs whose names have a word
python -m benchmarks.products --models                where the gain of a whole model comes from
"""

import functools
import sys
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F

import fuser
from benchmarks.models import MODELS, TOKENS
from benchmarks.racing import race
from benchmarks.tables import duration, table
from fuser.frontends.torch_backend import products
from fuser.frontends.torch_backend.backend import compile_module


class Case(NamedTuple):
    function: Callable
    inputs: Callable
    # Other ways to the same result, by name. Each takes the same inputs.
    peers: dict[str, Callable] = {}  # noqa: RUF012


def normal(*shapes):
    return lambda: [torch.randn(shape) for shape in shapes]


def in_numpy(*shapes):
    return lambda: [each.numpy() for each in normal(*shapes)()]


def multiply_and_sum(x, w):
    return (x[:, :, None] * w[None]).sum(1)


def dense_layer(x, w, bias, residual):
    return F.gelu(F.linear(x, w, bias)) + residual


def attention(q, k, v, bias):
    return torch.softmax(q @ k.mT * q.shape[-1] ** -0.5 + bias, -1) @ v


def masked_attention(q, k, v, mask):
    scores = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(~mask, -torch.inf)
    return torch.softmax(scores, -1) @ v


def loss(x, w, labels):
    return F.cross_entropy(F.linear(x, w), labels)


def quantized(x, w, scales):
    return F.linear(x, w.to(x.dtype)) * scales


def nearest_centroid(points, centroids):
    return ((points[:, None] - centroids[None]) ** 2).sum(-1).argmin(1)


def nearest_by_product(points, centroids):
    return ((centroids**2).sum(1) - 2 * points @ centroids.T).argmin(1)


def convolve(signal, taps):
    return np.convolve(signal, taps)


def matmul(x, w):
    return x @ w


def on_tensors(function):
    return lambda *arrays: function(*map(torch.from_numpy, arrays))


HEADS = [(1, 8, 2048, 64)] * 3
SDPA = {"scaled_dot_product_attention": F.scaled_dot_product_attention}
BLAS = {"NumPy": np.matmul, "torch": on_tensors(torch.mm)}
CASES = {
    **{
        f"product, {n}³": Case(multiply_and_sum, in_numpy((n, n), (n, n)), BLAS)
        for n in (512, 1024, 2048)
    },
    **{
        f"linear + GELU + residual, {m} × {k} × {n}": Case(
            dense_layer, normal((m, k), (n, k), n, (m, n))
        )
        for m, k, n in ((128, 768, 3072), (128, 3072, 768), (512, 768, 3072))
    },
    "attention with a bias, 2,048": Case(attention, normal(*HEADS, (1, 8, 2048, 2048)), SDPA),
    "attention with a mask, 2,048": Case(
        masked_attention, lambda: [*normal(*HEADS)(), torch.rand(2048, 2048) < 0.8], SDPA
    ),
    "linear + cross-entropy, 2,048 × 768 × 50,257": Case(
        loss, lambda: [*normal((2048, 768), (50257, 768))(), torch.randint(50257, (2048,))]
    ),
    "int8 weights, 1 × 8,192 × 16,384": Case(
        quantized,
        lambda: [
            torch.randn(1, 8192),
            torch.randint(-9, 9, (16384, 8192), dtype=torch.int8),
            torch.rand(16384),
        ],
        {"a read of the weights": lambda x, w, s: w.view(torch.int64).sum()},
    ),
    **{
        f"batch of {n} × {n}": Case(
            matmul,
            in_numpy(*[((1 << 18) // n**2, n, n)] * 2),
            {"NumPy": np.matmul, "torch": on_tensors(torch.bmm)},
        )
        for n in (3, 4, 8, 16, 32)
    },
    "nearest of 64 centroids, 100,000 × 16": Case(
        nearest_centroid,
        in_numpy((100_000, 16), (64, 16)),
        {"NumPy, by a product": nearest_by_product},
    ),
    "convolve, 10⁶ × 501": Case(convolve, in_numpy(10**6, 501), {"NumPy": np.convolve}),
}


def contenders(case, inputs, with_compilers):
    """Ours, and the peers."""
    if isinstance(inputs[0], np.ndarray):
        peers = dict(case.peers)
        if with_compilers and case.function in (matmul, nearest_centroid):
            import jax

            jitted, arrays = jax.jit(case.function), [*map(jax.numpy.asarray, inputs)]
            peers["JAX"] = lambda *_: jitted(*arrays).block_until_ready()
        return fuser.jit(case.function), peers
    torch._dynamo.reset()
    peers = {"eager": case.function, **case.peers}
    if with_compilers:
        peers["Inductor"] = torch.compile(case.function, dynamic=False)
    return torch.compile(case.function, backend="fuser", dynamic=False), peers


def measure(name, case, with_compilers):
    torch.manual_seed(0)
    inputs = case.inputs()
    ours, peers = contenders(case, inputs, with_compilers)
    got, wanted, *_ = (np.asarray(each(*inputs)) for each in (ours, *peers.values()))
    is_wrong = abs(got - wanted) > 1e-4 * abs(wanted).max()
    # Two centroids may be equally near, but for rounding.
    assert is_wrong.mean() <= 1e-4 * (got.dtype.kind == "i"), name
    calls = {"fuser": ours, **peers}
    times = race({who: functools.partial(call, *inputs) for who, call in calls.items()})
    ratios = (f"{times[peer] / times['fuser']:.2f}× {peer}" for peer in peers)
    return name, duration(times["fuser"]), ", ".join(ratios)


def sources_of_gain(name):
    """A prompt's time over eager's, as products are left alone, given a form, and then fused."""
    import transformers

    model = MODELS[name]
    kind = transformers.AutoModelForCausalLM if model.generates else transformers.AutoModel
    eager = kind.from_pretrained(model.repository, dtype=torch.float32).eval()
    tokens = torch.randint(1000, 20000, (1, TOKENS))
    calls = [functools.partial(eager, tokens)]
    for options, has_forms in ("disable=products", False), ("disable=products", True), ("", True):
        # Dynamo keeps one graph for each back end.
        backend = functools.partial(compile_module)
        calls.append(functools.partial(torch.compile(eager, backend=backend), tokens))
        fuser.configure(options=options)
        with mock.patch.object(products, "_SMALL", products._SMALL if has_forms else np.inf):
            torch.testing.assert_close(calls[-1]()[0], calls[0]()[0], rtol=1e-3, atol=1e-3)
    plain, *others = race(dict(enumerate(calls))).values()
    return model.title, duration(plain), *(f"{seconds / plain:.2f}" for seconds in others)


if __name__ == "__main__" and sys.argv[1:] == ["--models"]:
    with torch.no_grad():
        rows = [sources_of_gain(name) for name in ("distilgpt2", "bert")]
    print(table(["Prompt", "Eager", "Fusing the rest", "With forms", "All fused"], rows))
elif __name__ == "__main__":
    words = [word for word in sys.argv[1:] if word != "--eager"] or [""]
    chosen = {name: case for name, case in CASES.items() if any(word in name for word in words)}
    with torch.no_grad():
        rows = [measure(*each, "--eager" not in sys.argv) for each in chosen.items()]
    print(table(["Program", "fuser", "Speed"], rows))
