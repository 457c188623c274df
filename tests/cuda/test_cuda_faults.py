"""A bad index stops the device, and the source is portable CUDA."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from fuser import DataType, FusionDefinition
from fuser.errors import InputError
from fuser.planning.planner import source_key
from fuser.runtime.building import nvrtc
from fuser.runtime.custom.source import Parameter, cuda_source
from tests.compiler.compiling import define
from tests.cuda.emulation import emulated

TWO_LOOKUPS = """
with FusionDefinition() as fd:
    x, i, j = fd.define_tensor([-1]), *(fd.define_tensor([-1], dtype=DataType.Int) for _ in "ij")
    a = fd.ops.index_select(x, i, 0)
    fd.add_output(a + fd.ops.index_select(x, j, 0))
"""
X, GOOD, BAD = np.arange(9, dtype=np.float32), np.array([8, 0, 3, 1, 2]), np.array([0, 0, 0, 0, 9])
ODD_NAME = 'a "T1"  ??) é\\n%s*\n.py'


def lookups(path):
    names = {"FusionDefinition": FusionDefinition, "DataType": DataType}
    exec(compile(TWO_LOOKUPS, path, "exec"), names)
    return names["fd"]


# The first two would share a kernel if a source's key renumbered the names in its strings.
@pytest.mark.parametrize("name", ["T1.py", "T2.py", ODD_NAME])
def test_a_bad_index_is_an_assertion_that_names_its_line(name):
    with emulated():
        fd = lookups(f"/private/{name}")
        np.testing.assert_array_equal(fd.execute([X, GOOD, GOOD])[0], 2 * X[GOOD])
        for line, indices in [(4, [BAD, GOOD]), (5, [GOOD, BAD])]:
            with pytest.raises(InputError) as caught:
                fd.execute([X, *indices])
            message = f"{name}:{line}: index_select got an index out of range for axis 0"
            assert str(caught.value).startswith(message)


def test_a_key_leaves_strings_alone():
    texts = ['f("a // b");', 'f("a // c");', 'f("a  // c");', 'f("\\" // d");', 'f("\\" // e");']
    assert len(set(map(source_key, texts))) == len(texts)
    assert source_key('T1 = f("a"); // "b"') == source_key('T2 = f("a"); // "c')


def many_helpers(ops, x, n):
    e = ops.exp(x - ops.max(x, [1], keepdim=True))
    y = ops.where(e > 0.5, e / ops.sum(e, [1], keepdim=True), np.nan)
    return ops.cast(y, DataType.BFloat16), ops.max(n, [1])


def sources():
    yield lookups(ODD_NAME).inspect([X, GOOD, GOOD], "cuda").kernels[0].source
    inputs = [X.reshape(3, 3).astype(dtype.numpy) for dtype in (DataType.Half, DataType.Int)]
    yield define(many_helpers, *inputs).inspect(inputs, "cuda").kernels[0].source
    parameters = [Parameter("int64_t *y", "pointer"), Parameter("uint64_t n", "integer")]
    yield cuda_source("custom", parameters, [], "", "y[threadIdx.x] = n + scratch[0];", 32)


def test_nvcc_compiles_what_nvrtc_does(tmp_path):
    pytest.importorskip("cuda.bindings")
    wheels = Path(sysconfig.get_path("purelib"), "nvidia", "cu13", "bin")
    folders = [str(wheels), os.environ["PATH"], "/usr/local/cuda/bin"]
    nvcc = shutil.which("nvcc", path=os.pathsep.join(folders)) or pytest.skip("needs nvcc")
    for source in sources():
        assert nvrtc.compile(source, 90).functions
        (tmp_path / "kernel.cu").write_text(source)
        command = [nvcc, "-arch=sm_90", "-cubin", "-Werror=all-warnings", "kernel.cu"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
