"""Define a softmax, read the kernel that it becomes, and time it against NumPy."""

import timeit

import numpy as np

import fuser
from fuser import DataType, FusionDefinition

# -1 is a size that is known only at run time.
with FusionDefinition() as fd:
    x = fd.define_tensor(shape=[-1, -1], contiguity=True, dtype=DataType.Float)
    e = fd.ops.exp(x - fd.ops.max(x, dims=[1], keepdim=True))
    fd.add_output(e / fd.ops.sum(e, dims=[1], keepdim=True))


def numpy_softmax(x):
    e = np.exp(x - x.max(axis=1, keepdims=True))
    return e / e.sum(axis=1, keepdims=True)


def microseconds(function, argument):
    return 1e6 * np.median(timeit.repeat(lambda: function(argument), number=1, repeat=31))


rng = np.random.default_rng(0)
arrays = [rng.standard_normal(shape, np.float32) for shape in [(4, 10), (64, 333), (512, 1024)]]

print(f"The fusion:\n\n{fd!r}\n")
print(f"Its kernel, at the largest shape:\n\n{fd.inspect([arrays[-1]]).kernels[0].excerpt}\n")

print(f"{'shape':>12} {'NumPy':>12} {'fuser':>12} {'speed':>8}")
for array in arrays:
    (result,) = fd.execute([array])
    np.testing.assert_allclose(result, numpy_softmax(array), rtol=1e-5)
    theirs, ours = microseconds(numpy_softmax, array), microseconds(fd.execute, [array])
    print(f"{array.shape!s:>12} {theirs:9.1f} us {ours:9.1f} us {theirs / ours:7.1f}x")

print(f"\nKernels compiled for these {len(arrays)} shapes: {fuser.stats().compilations}")
print("(0 means that an earlier run left it in the disk cache.)")
