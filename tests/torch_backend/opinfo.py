"""PyTorch's own OpInfo samples through the back end, for every op that it takes.

    python -m tests.torch_backend.opinfo              every sample, as compiled kernels
    python -m tests.torch_backend.opinfo --evaluate   the same in NumPy, which is much quicker

Outputs, and gradients in float32, must match eager, and no op that has a rule may stay.
"""

import argparse
import itertools
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from fuser.frontends.torch_backend.rules import RULES
from tests.torch_backend.harness import compiled, evaluating, stayed

_NAMES = """
    abs acos acosh add addcdiv addcmul asin asinh atan atan2 atanh bitwise_and bitwise_left_shift
    bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil clamp clamp_max clamp_min copysign
    cos cosh div eq erf erfc erfinv exp exp2 expm1 floor floor_divide fmax fmin fmod frac gcd ge gt
    hypot isfinite isinf isnan isneginf isposinf le lerp lgamma log log10 log1p log2 logaddexp
    logical_and logical_not logical_or logical_xor logit lt masked_fill maximum minimum mul
    nan_to_num ne neg pow __rpow__ reciprocal remainder round rsqrt rsub __rsub__ sgn sigmoid sign
    signbit sin sinh sqrt square sub tan tanh true_divide trunc where xlogy
    clone contiguous bfloat16 bool double float half int long fill zero_
    arange full full_like new_full new_ones new_zeros ones ones_like scalar_tensor zeros zeros_like
    cat constant_pad_nd expand flip permute repeat reshape select select_scatter slice slice_scatter
    split split_with_sizes squeeze stack t transpose tril triu unbind unsafe_split
    unsqueeze view
    gather index_select __getitem__
    scatter scatter_add index_add index_copy index_fill index_put
    all amax amin any argmax argmin cumprod cumsum linalg.vector_norm logsumexp max mean min prod
    std std_mean sum var var_mean
    softmax log_softmax _softmax_backward_data torch.ops.aten._safe_softmax.default
    native_layer_norm native_dropout_backward
"""
_FUNCTIONAL = """
    batch_norm binary_cross_entropy_with_logits celu elu embedding gelu glu group_norm hardsigmoid
    hardswish hardtanh huber_loss layer_norm leaky_relu logsigmoid mish mse_loss nll_loss
    pixel_shuffle pixel_unshuffle prelu relu rms_norm silu smooth_l1_loss softplus threshold
    max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d
    adaptive_max_pool2d adaptive_max_pool3d adaptive_avg_pool1d
    adaptive_avg_pool2d adaptive_avg_pool3d
"""
NAMES = [*_NAMES.split(), *(f"nn.functional.{name}" for name in _FUNCTIONAL.split())]
DTYPES = ["float32", "bfloat16", "int64", "bool"]

# The limits that docs/torch.md states. A sample that meets one must still match eager.
_LIMITS = {
    "a size or number depends on data",
    "it writes to a slice with a step",
    "it multiplies as it scatters",
    "its index is a mask",
    "its result is empty, and only its indices matter",
    "its order is neither 1 nor 2",
    "its result is not dense in memory",
}
# Other ATen ops that these OpInfos bring into a forward graph.
_OTHER_OPS = {
    "aten.digamma",
    "aten.round.decimals",
    "aten.embedding_renorm",
    "aten.copy_",
    "aten.empty",
}


def op_infos(names):
    found = [op for op in op_db if op.name in names]
    assert {op.name for op in found} == set(names), set(names) - {op.name for op in found}
    # Some variants are only for complex numbers, or for CUDA.
    return [op for op in found if op.supported_dtypes("cpu") & {torch.float32, torch.int64}]


def samples(op, dtype, most=None):
    """With a limit, they are spread over the whole list, whose first are the most trivial."""
    if dtype not in op.supported_dtypes("cpu"):
        return []
    torch.manual_seed(0)
    differentiable = dtype is torch.float32 and op.supports_autograd
    every = list(op.sample_inputs("cpu", dtype, requires_grad=differentiable))
    step = -(-len(every) // most) if most and every else 1
    return every[::-step]


def check_sample(op, sample, dynamic=False):
    leaves, spec = tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [n for n, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    tensors = [leaves[place] for place in places]

    def function(*given):
        flat = list(leaves)
        for place, tensor in zip(places, given, strict=True):
            flat[place] = tensor
        first, arguments, keywords = tree_unflatten(flat, spec)
        return tree_leaves(op(first, *arguments, **keywords))

    # Dynamo cannot read every OpInfo's Python, so it hands the call whole to AOTAutograd.
    torch.compiler.reset()
    torch.compiler.allow_in_graph(function)
    ours, reports = compiled(lambda *given: function(*given), fullgraph=True, dynamic=dynamic)
    actual, expected = _run(ours, tensors), _run(function, tensors)
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True)
    except AssertionError:
        # Eager's own error can be the larger one.
        _assert_as_accurate(actual, expected, _run(function, tree_map(_to_double, tensors)))

    assert reports
    forward = stayed(report for report in reports if report.kind != "backward")
    for name, reason in stayed(reports).items():
        has_rule = name in RULES or f"{name}.default" in RULES
        if has_rule or (name in forward and name not in _OTHER_OPS):
            assert reason in _LIMITS, f"{name} stayed with PyTorch: {reason}"


def _run(function, tensors):
    """The outputs, the inputs afterwards, and the inputs' gradients."""
    inputs = [_copy(tensor) for tensor in tensors]
    outputs = function(*inputs)
    live = [y for y in outputs if y.requires_grad]
    sources = [x for x in inputs if x.requires_grad]
    if not live:
        return [*outputs, *inputs]
    weights = [torch.arange(y.numel()).remainder(5).sub(1.5).view(y.shape).to(y) for y in live]
    gradients = torch.autograd.grad(live, sources, weights, materialize_grads=True)
    return [*outputs, *inputs, *gradients]


def _copy(tensor):
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _to_double(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


def _assert_as_accurate(actual, expected, exact):
    for ours, eager, truth in zip(actual, expected, exact, strict=True):
        try:
            torch.testing.assert_close(ours, eager, equal_nan=True)
        except AssertionError:
            if not ours.is_floating_point() or (ours.shape, ours.dtype) != (
                eager.shape,
                eager.dtype,
            ):
                raise
            finite = truth.to(ours.dtype).isfinite()
            torch.testing.assert_close(ours[~finite], truth[~finite].to(ours.dtype), equal_nan=True)
            errors = [(y.double() - truth)[finite].norm() for y in (ours, eager)]
            if finite.any() and not errors[0] <= 2 * errors[1].nan_to_num(torch.inf):
                raise


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=NAMES, help="OpInfo names (default: all)")
    parser.add_argument("--evaluate", action="store_true", help="use the NumPy evaluator")
    parser.add_argument("--dynamic", action="store_true", help="trace with dynamic shapes")
    parser.add_argument("--dtypes", nargs="+", default=DTYPES)
    parser.add_argument("--samples", type=int, help="the most for each op and dtype")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    count = failures = 0
    with evaluating(options.evaluate):
        for name, op in itertools.product(options.dtypes, op_infos(options.names)):
            for sample in samples(op, getattr(torch, name), options.samples):
                count += 1
                try:
                    check_sample(op, sample, options.dynamic)
                except Exception as error:
                    failures += 1
                    print(f"{op.full_name} {name} {sample.summary()}\n    {error!r}", flush=True)
    print(f"{count} samples, {failures} failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
