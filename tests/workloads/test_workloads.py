"""The benchmarks' workloads are right at sizes that no vector or tile divides."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from fuser.tools.workloads import WORKLOADS

SHAPES = {
    "rc": [(1, 1), (1, 130), (67, 1), (515, 3), (37, 17), (130, 1001), (3, 70001)],
    "bhsd": [(1, 1, 1, 2), (2, 3, 5, 6), (2, 2, 3, 5), (3, 5, 67, 130)],
    "nchw": [(1, 8, 1, 2), (3, 24, 5, 7), (5, 40, 33, 19)],
    "bhs": [(1, 1, 1), (2, 3, 7), (2, 3, 131)],
}
# Of each value's magnitude plus the output's root mean square. bfloat16 rounds once, to 8 bits.
TOLERANCES = {"float32": 1e-5, "bfloat16": 2**-8}
ONE_KERNEL = ["softmax", "layer_norm", "residual_rms_norm", "rope", "transpose_add"]

SOFTMAX_AT_50_SIZES = """
import json, sys
import fuser
from fuser.tools.workloads import CORE

softmax = CORE["softmax"]
fd = softmax.define()
for size in range(1, 51):
    (y,) = fd.execute(softmax.make_inputs((size, 1 + (size - 1) ** 2)))
    assert abs(y.sum(1) - 1).max() < 1e-5
heavy = {"sympy", "networkx", "jinja2", "torch", "ml_dtypes"} & set(sys.modules)
print(json.dumps([fuser.stats().compilations, sorted(heavy)]))
"""


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_matches_float64(name):
    workload = WORKLOADS[name]
    fd = workload.define()
    for shape in SHAPES[workload.axes]:
        inputs = workload.make_inputs(shape)
        outputs = fd.execute(inputs)
        moved = sum(x.nbytes for x in inputs), sum(y.nbytes for y in outputs)
        assert moved == workload.bytes_moved(shape)
        answers = zip(outputs, workload.reference(inputs), workload.outputs, strict=True)
        for output, expected, operand in answers:
            assert (output.dtype.name, output.shape) == (operand.dtype, expected.shape)
            assert output.flags.c_contiguous
            tolerance = TOLERANCES[operand.dtype]
            np.testing.assert_allclose(
                output.astype(float),
                expected,
                rtol=tolerance,
                atol=tolerance * np.sqrt(np.mean(expected**2)),
                err_msg=f"at {shape}",
            )


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_workload_is_one_kernel(name):
    workload = WORKLOADS[name]
    assert len(workload.define().inspect(workload.make_inputs(workload.medium)).kernels) == 1


def test_fifty_sizes_compile_once_and_a_warm_process_loads_no_compiler(tmp_path):
    def run():
        environment = {**os.environ, "FUSER_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, "-c", SOFTMAX_AT_50_SIZES]
        return json.loads(subprocess.check_output(command, env=environment))

    compilations, heavy_modules = run()
    assert compilations == 1
    assert "jinja2" in heavy_modules
    assert run() == [0, []]
