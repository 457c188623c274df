"""A custom op with an `epsilon` attribute, in C, in CUDA and in Python.

The CUDA kernel runs if PyTorch finds a GPU.
"""

import importlib.util

import numpy as np

import fuser


@fuser.custom_op
def rms_norm(ctx, x, weight):
    ctx.require(
        x.shape[1] == weight.shape[0],
        "a row has {} elements, but the weight has {}.",
        x.shape[1],
        weight.shape[0],
    )
    return {"y": (x.dtype, x.shape)}


@rms_norm.register("c", key="float32[0,1] float32[0]")
def rms_norm_in_c(ctx):
    x, _ = ctx.operands
    return ctx.kernel(
        """
        const int64_t n = x_shape[1];
        for (int64_t row = begin; row < end; row++) {
            double squares = 0;
            for (int64_t j = 0; j < n; j++) squares += (double)x[row * n + j] * x[row * n + j];
            const float scale = (float)(1 / sqrt(squares / (double)n + epsilon));
            for (int64_t j = 0; j < n; j++) y[row * n + j] = x[row * n + j] * scale * weight[j];
        }
        """,
        tasks=x.shape[0],
        values={"epsilon": ctx.attrs.get("epsilon", float)},
    )


@rms_norm.register("cuda", key="float32[0,1] float32[0]")
def rms_norm_in_cuda(ctx):
    x, _ = ctx.operands
    threads = min(128, ctx.device.max_block)
    return ctx.kernel(
        """
        const int64_t n = x_shape[1], start = blockIdx.x * n;
        double *const partial = (double *)scratch;
        double squares = 0;
        for (int64_t j = threadIdx.x; j < n; j += blockDim.x)
            squares += (double)x[start + j] * x[start + j];
        partial[threadIdx.x] = squares;
        __syncthreads();
        for (unsigned half = blockDim.x / 2; half > 0; half /= 2) {
            if (threadIdx.x < half) partial[threadIdx.x] += partial[threadIdx.x + half];
            __syncthreads();
        }
        const float scale = (float)(1 / sqrt(partial[0] / (double)n + epsilon));
        for (int64_t j = threadIdx.x; j < n; j += blockDim.x)
            y[start + j] = x[start + j] * scale * weight[j];
        """,
        tasks=x.shape[0],
        block=threads,
        scratch=8 * threads,
        values={"epsilon": ctx.attrs.get("epsilon", float)},
    )


@rms_norm.register("python")
def rms_norm_in_python(ctx):
    """The fallback, for other dtypes and layouts. It suits NumPy arrays and torch tensors."""
    (x, weight), (y,) = ctx.operands, ctx.results
    mean = (x * x).mean(1)[:, None]
    y[...] = x * (mean + ctx.attrs.get("epsilon", float)) ** -0.5 * weight


def define():
    with fuser.FusionDefinition() as fd:
        x, residual = (fd.define_tensor([-1, -1], contiguity=True) for _ in range(2))
        weight = fd.define_tensor([-1], contiguity=True)
        fd.add_output(fd.ops.tanh(rms_norm(x + residual, weight, epsilon=1e-5)) * 2)
    return fd


def main():
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(shape, np.float32) for shape in [(8, 300), (8, 300), (300,)]]
    total = inputs[0].astype(float) + inputs[1]
    expected = 2 * np.tanh(total / np.sqrt(np.mean(total**2, 1, keepdims=True) + 1e-5) * inputs[2])

    fd = define()
    print("steps:", ", ".join(segment.kind for segment in fd.inspect(inputs).segments))
    (y,) = fd.execute(inputs)
    print(f"C: largest error {np.abs(y - expected).max():.1e}")

    y = rms_norm(total, inputs[2].astype(float), epsilon=1e-5)
    print(f"Python, in float64: largest error {np.abs(2 * np.tanh(y) - expected).max():.1e}")

    torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
    if torch and torch.cuda.is_available():
        (y,) = fd.execute([torch.from_numpy(array).cuda() for array in inputs])
        print(f"CUDA: largest error {np.abs(y.cpu().numpy() - expected).max():.1e}")


if __name__ == "__main__":
    main()
