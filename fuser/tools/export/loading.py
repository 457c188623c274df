"""`fuser.load`: runs a built bundle. It needs no compiler, and imports none of fuser's stages."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fuser.arguments import Argument, TensorInfo
from fuser.dtypes import DataType
from fuser.errors import FuserError, InputError, InternalError, ToolchainError
from fuser.frontends.random_state import take_random_state
from fuser.runtime import _native, hooks
from fuser.runtime.arrays import autograd, torch_tensors
from fuser.runtime.arrays.inputs import describe, describe_each, flatten, wrong_count
from fuser.runtime.building.kernels import Library
from fuser.runtime.cuda.frameworks import Place, Sizes, find_place
from fuser.tools.export import abi
from fuser.tools.export.abi import Status

_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(abi.Call))
_CODES = {dtype: code for code, dtype in enumerate(abi.DTYPES)}
_ERRORS = {
    Status.TOO_LARGE: MemoryError,
    Status.WRONG_CPU: ToolchainError,
    Status.GPU_ERROR: ToolchainError,
}


def load(directory: str | os.PathLike[str]) -> Bundle:
    """Open the folder that CMake built a bundle in. Its code runs in this process."""
    folder = Path(directory)
    text = _read(folder, abi.MANIFEST)
    manifest = _parse(folder, text)
    name = f"lib{manifest['prefix']}.so"
    files = {abi.MANIFEST: text} | {each: _read(folder, each) for each in (abi.ISA_FILE, name)}
    recorded = _read(folder, abi.CHECKSUMS).decode(errors="replace").splitlines()
    for each, contents in files.items():
        if f"{hashlib.sha256(contents).hexdigest()}  {each}" not in recorded:
            raise _damaged(folder, f"{each} does not match {abi.CHECKSUMS}")
    isa, supported = files[abi.ISA_FILE].decode(errors="replace").strip(), _native.supported_isas()
    is_gpu = isa.startswith("sm_")
    if not is_gpu and isa not in supported:
        raise ToolchainError(
            f"The bundle in {folder} is built for {isa}, but this CPU runs {', '.join(supported)}. "
            "Export and build it for one of those."
        )
    library = Library(files[name])
    try:
        fusions = manifest["fusions"].items()
        return Bundle({n: Fusion(library, facts, is_gpu) for n, facts in fusions})
    except (AttributeError, KeyError, TypeError, InternalError) as error:
        # The manifest was damaged before the build took its checksum.
        raise _damaged(folder, f"{abi.MANIFEST} does not describe {name}") from error


def _read(folder: Path, name: str) -> bytes:
    try:
        return (folder / name).read_bytes()
    except OSError as error:
        raise FuserError(
            f"{folder} is not a built bundle: {error}. Build one with `cmake -S BUNDLE -B "
            "BUNDLE/build && cmake --build BUNDLE/build`, and load BUNDLE/build."
        ) from error


def _parse(folder: Path, text: bytes) -> dict[str, Any]:
    try:
        manifest = json.loads(text)
    except ValueError as error:
        raise _damaged(folder, f"{abi.MANIFEST} is not JSON") from error
    match manifest:
        case {"kind": abi.KIND, "format": int(number)} if number > abi.FORMAT:
            raise FuserError(
                f"The bundle in {folder} has format {number}, and this version of fuser reads up "
                f"to format {abi.FORMAT}. Upgrade fuser."
            )
        case {"kind": abi.KIND, "format": 1 | abi.FORMAT, "prefix": str(name)} if (
            name.isidentifier()
        ):
            return dict(manifest)
    raise _damaged(folder, f"{abi.MANIFEST} does not describe a bundle")


def _damaged(folder: Path, problem: str) -> FuserError:
    return FuserError(f"The bundle in {folder} is damaged: {problem}. Build it again.")


class NoSuchFusionError(FuserError, KeyError):
    __str__ = FuserError.__str__


class Bundle(Mapping[str, "Fusion"]):
    """The fusions of a bundle, by name."""

    def __init__(self, fusions: dict[str, Fusion]) -> None:
        self._fusions = fusions

    def __getitem__(self, name: str) -> Fusion:
        if name not in self._fusions:
            names = ", ".join(map(repr, self))
            raise NoSuchFusionError(f"The bundle has no fusion named {name!r}, only {names}.")
        return self._fusions[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fusions)

    def __len__(self) -> int:
        return len(self._fusions)


class Fusion:
    def __init__(self, library: Library, facts: Mapping[str, Any], is_gpu: bool) -> None:
        self._library, self._is_gpu = library, is_gpu
        self._shapes, self._run = (
            _FUNCTION(library.function(f"{facts['symbol']}_{part}")) for part in ("shapes", "run")
        )
        self._symbol: str = facts["symbol"]
        self._written = [n for n, each in enumerate(facts["inputs"]) if each["written"]]
        self._random_draws: int = facts["random_draws"]
        self._input_count = len(facts["inputs"]) - (2 if self._random_draws else 0)
        self._output_count = len(facts["outputs"])

    def execute(self, inputs: Sequence[Any]) -> list[Any]:
        """Like `FusionDefinition.execute`, but every result is a new array."""
        given = flatten(inputs)
        place = find_place(given, "cuda" if self._is_gpu and not _has_arrays(given) else None)
        if bool(place) != self._is_gpu:
            raise InputError(
                f"The bundle is built for a {'GPU' if self._is_gpu else 'CPU'}, "
                "and the arrays are not in its memory."
            )

        def run() -> list[Any]:
            with place.framework.entered(place.device) if place else contextlib.nullcontext():
                call, results, _alive = self._prepare(given, place)
                _check(call, self._run(call))
            return results

        cause = f"{self._symbol} is in a bundle. Export its backward() too."
        return autograd.run_without(run, given, self._written, cause)

    def _prepare(
        self, given: Sequence[Any], place: Place | None = None
    ) -> tuple[abi.Call, list[Any], object]:
        """Gives a call that is ready to run, its results, and the other memory that it uses."""
        if len(given) != self._input_count:
            raise InputError(wrong_count(self._input_count, len(given)))
        arrays = [self._readable(value, position) for position, value in enumerate(given)]
        if self._random_draws:
            arrays += take_random_state(self._random_draws, place)
        values = (abi.Value * len(arrays))()
        for position, argument in enumerate(describe([[value] for value in arrays])):
            _fill(values[position], argument, position)
        outputs = (abi.Value * self._output_count)()
        call = abi.Call(values, outputs, len(values), len(outputs))
        call.parallel_for, call.threads = _native.parallel_for()
        _check(call, self._shapes(call))

        if place:
            call.pool, size = place.stream(), (call.workspace_bytes,)
            workspace, call.workspace = _on_gpu(place, _CODES[DataType.UInt8], size, (1,))
        else:
            workspace, call.workspace = _native.new_bytes(call.workspace_bytes)
        results = [_allocate(output, place) for output in outputs]
        if any(map(torch_tensors.is_tensor, given)):
            results = [torch_tensors.as_result(result) for result in results]
            for position in self._written:
                torch_tensors.bind().autograd.graph.increment_version(given[position])
        return call, results, (arrays, workspace)

    def _readable(self, value: Any, position: int) -> Any:
        """The value, or a copy if kernels cannot read it where it is."""
        if isinstance(value, TensorInfo):
            raise InputError(f"Argument {position} only describes an array.")
        stand_in, is_copy = hooks.adapt(value, position)
        read_only = isinstance(value, np.ndarray) and not value.flags.writeable
        if position in self._written and (is_copy or read_only):
            problem = "it is read-only" if read_only else "it cannot be used in place"
            raise InputError(
                f"The fusion writes to argument {position}, but {problem}. Pass a plain copy."
            )
        return stand_in if is_copy else value


def _fill(value: abi.Value, argument: Argument, position: int) -> None:
    if isinstance(argument, TensorInfo):
        if (rank := len(argument.shape)) > abi.MAX_RANK:
            raise InputError(f"Argument {position} has more than {abi.MAX_RANK} axes.")
        value.dtype, value.rank, value.data = _CODES[argument.dtype], rank, argument.address
        value.shape[:rank], value.strides[:rank] = argument.shape, argument.strides
        return
    value.rank = abi.NUMBER
    if isinstance(argument, int) and -(2**63) <= argument < 2**64:
        whole = DataType.Int if argument < 2**63 else DataType.UInt64
        value.dtype = _CODES[DataType.Bool if isinstance(argument, bool) else whole]
        value.integer = argument
    else:
        is_complex = isinstance(argument, complex)
        value.dtype = _CODES[DataType.ComplexDouble if is_complex else DataType.Double]
        try:
            value.real, value.imag = argument.real, argument.imag
        except OverflowError:
            value.real = math.inf if argument.real > 0 else -math.inf


def _has_arrays(inputs: Sequence[Any]) -> bool:
    return any(isinstance(argument, TensorInfo) for argument in describe_each(inputs))


def _on_gpu(place: Place, code: int, shape: Sizes, strides: Sizes) -> tuple[Any, int | None]:
    array = place.empty(shape, strides, place.dtypes[code])
    (info,) = describe([array])
    assert isinstance(info, TensorInfo)
    return array, info.address


def _allocate(output: abi.Value, place: Place | None) -> Any:
    dtype, shape = abi.DTYPES[output.dtype], tuple(output.shape[: output.rank])
    if place:
        array, output.data = _on_gpu(
            place, output.dtype, shape, tuple(output.strides[: output.rank])
        )
        return array
    if 0 in shape:
        return np.empty(shape, dtype.numpy)
    memory, output.data = _native.new_bytes(math.prod(shape) * dtype.itemsize)
    strides = [stride * dtype.itemsize for stride in output.strides[: output.rank]]
    return np.ndarray(shape, dtype.numpy, memory, 0, strides)


def _check(call: abi.Call, status: int) -> None:
    if status:
        raise _ERRORS.get(Status(status), InputError)(call.message.decode(errors="replace"))
