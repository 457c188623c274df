"""An ordinary script, for diff_bench.py to compare: reshape(T0[a, b, c]) + reshape(T1[d, e])."""

import numpy as np

from fuser import FusionDefinition

with FusionDefinition() as flat_sum:
    x = flat_sum.define_tensor(shape=[-1, -1, -1], contiguity=True)
    y = flat_sum.define_tensor(shape=[-1, -1], contiguity=True)
    flat_sum.add_output(flat_sum.ops.reshape(x, [-1]) + flat_sum.ops.reshape(y, [-1]))

rng = np.random.default_rng()
inputs = [rng.random((16, 32, 64), np.float32), rng.random((128, 256), np.float32)]
(total,) = flat_sum.execute(inputs)
print(total.shape)
