"""Results against float64. Large answers are sampled and kept on disk: they take seconds."""

import hashlib
import inspect
from pathlib import Path

import numpy as np

from benchmarks import numpy_set
from benchmarks.cases import Case
from fuser.tools import workloads

_SAMPLE = 1 << 20
# Of each value's magnitude plus the output's root mean square. They tell wrong from right;
# the tests hold fuser to much less.
_TOLERANCES = {"bfloat16": 1e-2, "float32": 1e-3, "float64": 1e-9, "int64": 0}


class WrongResultError(Exception):
    pass


def store_reference(case: Case, folder: Path) -> Path:
    sources = sorted(Path(inspect.getfile(workloads)).parent.glob("*.py"))
    text = b"".join(path.read_bytes() for path in sources if path.name != "programs.py")
    version = hashlib.sha256(text + Path(inspect.getfile(numpy_set)).read_bytes()).hexdigest()
    path = folder / f"{case.key} {version[:8]}.npz"
    if not path.exists():
        outputs = case.problem.reference(case.problem.make_inputs(case.shape))
        arrays = {f"values{i}": _sample(output) for i, output in enumerate(outputs)}
        arrays |= {f"shape{i}": output.shape for i, output in enumerate(outputs)}
        folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial.npz")
        np.savez(partial, **arrays)
        partial.replace(path)
    return path


def check(case: Case, outputs: list[np.ndarray], reference: Path) -> None:
    with np.load(reference) as stored:
        for i, (output, operand) in enumerate(zip(outputs, case.problem.outputs, strict=True)):
            shape, expected = tuple(stored[f"shape{i}"]), stored[f"values{i}"]
            if output.shape != shape:
                raise WrongResultError(f"output {i} has shape {output.shape}")
            if not output.flags.c_contiguous:
                raise WrongResultError(f"output {i} is not row-major")
            # torch hands bfloat16 to NumPy as float32, and Numba's scalars are Python's.
            if shape and operand.dtype not in (output.dtype.name, "bfloat16"):
                raise WrongResultError(f"output {i} is {output.dtype}")
            scale = np.abs(expected) + np.sqrt(np.mean(np.square(expected)))
            error = np.abs(_sample(output).astype(float) - expected)
            if not np.all(error <= _TOLERANCES[operand.dtype] * scale):
                raise WrongResultError(f"output {i} is off by {np.max(error / scale):.1e}")


def _sample(array: np.ndarray) -> np.ndarray:
    """All of a small array; of a large one, its ends and evenly spaced values between."""
    flat = array.reshape(-1)
    if flat.size <= _SAMPLE:
        return flat
    return np.concatenate([flat[:4096], flat[::251], flat[-4096:]])
