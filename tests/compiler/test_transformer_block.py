"""A whole transformer block, forward and backward, as one fusion."""

import math

import pytest
from compiling import assert_close, compiled, define, randn, softmax

import fuser

HEADS, EPSILON = 2, 1e-5


def normalise(ops, x, scale, centred):
    """Layer norm or RMS norm, and the function that takes it backward."""
    x = x - ops.mean(x, [2], keepdim=True) if centred else x
    rstd = ops.rsqrt(ops.mean(x * x, [2], keepdim=True) + EPSILON)
    unit = x * rstd

    def backward(dy):
        g = dy * scale
        dx = g - unit * ops.mean(g * unit, [2], keepdim=True)
        dx = dx - ops.mean(g, [2], keepdim=True) if centred else dx
        return dx * rstd, ops.sum(dy * unit, [0, 1]), ops.sum(dy, [0, 1])

    return unit * scale, backward


def dense(ops, x, weight):
    def backward(dy):
        rows, inputs = (ops.reshape(t, [-1, t.size(2)]) for t in (dy, x))
        return dy @ weight, ops.permute(rows, [1, 0]) @ inputs

    return ops.linear(x, weight), backward


def attend(ops, qkv):
    batch, length, _ = qkv.shape()
    heads = ops.reshape(qkv, [batch, length, 3, HEADS, -1])
    q, k, v = (ops.permute(heads[:, :, n], [0, 2, 1, 3]) for n in range(3))
    scale = ops.rsqrt(ops.cast(q.size(3), fuser.DataType.Float))

    def flipped(t):
        return ops.permute(t, [0, 1, 3, 2])

    def merged(t):
        return ops.reshape(ops.permute(t, [0, 2, 1, 3]), [batch, length, -1])

    future = ops.iota(length) > ops.iota(length)[:, None]
    p = softmax(ops, ops.where(future, -math.inf, (q @ flipped(k)) * scale))

    def backward(dy):
        dy = ops.permute(ops.reshape(dy, [batch, length, HEADS, -1]), [0, 2, 1, 3])
        dp = dy @ flipped(v)
        ds = p * (dp - ops.sum(dp * p, [3], keepdim=True)) * scale
        return ops.cat([merged(ds @ k), merged(flipped(ds) @ q), merged(flipped(p) @ dy)], 2)

    return merged(p @ v), backward


def block(ops, centred, x, dy, g1, b1, qkv, out, g2, b2, up, down):
    n1, back_n1 = normalise(ops, x, g1, centred)
    packed, back_qkv = dense(ops, n1 + b1, qkv)
    mixed, back_attend = attend(ops, packed)
    projected, back_out = dense(ops, mixed, out)
    h = x + projected
    n2, back_n2 = normalise(ops, h, g2, centred)
    u, back_up = dense(ops, n2 + b2, up)
    gate = ops.sigmoid(u)
    last, back_down = dense(ops, u * gate, down)

    d, d_down = back_down(dy)
    d, d_up = back_up(d * gate * (1.0 + u * (1.0 - gate)))
    d, d_g2, d_b2 = back_n2(d)
    dh = dy + d
    d, d_out = back_out(dh)
    d, d_qkv = back_qkv(back_attend(d))
    d, d_g1, d_b1 = back_n1(d)
    return h + last, dh + d, d_g1, d_b1, d_qkv, d_out, d_g2, d_b2, d_up, d_down


def arguments(batch, length, width):
    vectors = [randn(width, seed=n) for n in range(4)]
    shapes = (3 * width, width), (width, width), (2 * width, width), (width, 2 * width)
    qkv, out, up, down = (randn(*shape) / math.sqrt(width) for shape in shapes)
    x, dy = (randn(batch, length, width, seed=n) for n in range(2))
    return [x, dy, *vectors[:2], qkv, out, *vectors[2:], up, down]


def by_autograd(centred, arrays):
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    x, dy, *weights = (torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in arrays)
    g1, b1, qkv, out, g2, b2, up, down = weights
    norm = functional.layer_norm if centred else functional.rms_norm
    packed = (norm(x, g1.shape, g1, eps=EPSILON) + b1) @ qkv.T
    q, k, v = packed.unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
    mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    h = x + mixed.transpose(1, 2).flatten(2) @ out.T
    y = h + functional.silu((norm(h, g2.shape, g2, eps=EPSILON) + b2) @ up.T) @ down.T
    return [t.detach().numpy() for t in (y, *torch.autograd.grad(y, [x, *weights], dy))]


def definition(centred):
    return define(lambda ops, *tensors: block(ops, centred, *tensors), *arguments(2, 5, 8))


NORMS = pytest.mark.parametrize("centred", [True, False], ids=["layer norm", "RMS norm"])


@NORMS
def test_it_matches_autograd(centred):
    fd = definition(centred)
    for sizes in (2, 5, 8), (3, 37, 44):
        inputs = arguments(*sizes)
        for actual, expected in zip(fd.execute(inputs), by_autograd(centred, inputs), strict=True):
            assert_close(actual, expected, 2e-5)


@NORMS
@pytest.mark.usefixtures("library_products")
def test_what_lies_between_two_products_is_one_kernel(centred):
    compilation = compiled(definition(centred), *arguments(2, 5, 8))
    segments = [kernel.segment for kernel in compilation.kernels]
    # Each way: two norms, the softmax and joining the heads. The gate serves both ways at once.
    assert len(segments) == 9
    results = [result.tensor for result in compilation.fusion.results]
    for scale, shift in (results[2:4], results[6:8]):
        (segment,) = [each for each in segments if scale in each.outputs]
        assert shift in segment.outputs and any(t.ndim == 3 for t in segment.outputs)
        gradient = shift.producers[0]
        assert [each for each in segments if gradient in each.inputs] == [segment]


def test_a_deeper_stack_needs_no_more_memory(request):
    if request.config.getoption("target") != "c":
        pytest.skip("the pool holds the CPU's memory")

    def peak(layers):
        def stack(ops, x, *others):
            for _ in range(layers):
                x = block(ops, True, x, *others)[0]
            return x

        inputs = arguments(8, 64, 64)
        fuser.empty_pool()
        define(stack, *inputs).execute(inputs)
        return fuser.stats().pooled_bytes

    assert 0 < peak(6) == peak(3)
