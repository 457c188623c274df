"""`fuser.export`: writes the files of a bundle."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from fuser._version import __version__
from fuser.codegen.definitions import fill
from fuser.errors import FuserError
from fuser.frontends.dsl.definition import FusionDefinition
from fuser.frontends.jit.function import Jitted
from fuser.ir import sizes
from fuser.ir.nodes import TensorView, Value
from fuser.runtime.building import toolchain
from fuser.tools.export import abi
from fuser.tools.export.builds import MACHINES, BundleBuild, target_named
from fuser.tools.export.variants import compile_variants

_SPARE_ENTRIES = 16
_SOURCE = re.compile(rf"({'|'.join(MACHINES)}|sm_\d+)/(kernel\d+\.cu?|fusions\.c)")


def export(
    fusions: Mapping[str, FusionDefinition | Jitted],
    directory: str | os.PathLike[str],
    *,
    isa: str | Sequence[str] | None = None,
    prefix: str = "fused",
    examples: Mapping[str, Sequence[Sequence[Any]]] | None = None,
) -> None:
    """Write the fusions as C sources, a header, a CMake file and a manifest.

    `isa` is avx512, avx2, sse2, neon or a GPU's, such as sm_90, or several of them; by default it
    is this CPU's. `prefix` names the library and starts its symbols. `examples` may give, for a
    name, lists of inputs whose layouts get kernels of their own. A jitted function needs one.
    """
    isas = list(dict.fromkeys([isa] if isinstance(isa, str) else isa or [toolchain.host_cpu().isa]))
    examples = examples or {}
    _check_request(fusions, isas, prefix, examples)
    folder = Path(directory)
    _check_folder(folder)
    symbols = _symbols(list(fusions), prefix)
    builds = [
        BundleBuild(
            each,
            prefix,
            symbols,
            {
                n: compile_variants(n, fd, examples.get(n, ()), target_named(each))
                for n, fd in fusions.items()
            },
        )
        for each in isas
    ]
    capacity = max(len(build.entries) for build in builds) + _SPARE_ENTRIES
    files = {name: text for build in builds for name, text in build.files(capacity).items()}
    files[f"{prefix}.h"] = fill(
        "bundle/header.j2",
        version=__version__,
        prefix=prefix,
        format=abi.FORMAT,
        max_rank=abi.MAX_RANK,
        message_bytes=abi.MESSAGE_BYTES,
        statuses=list(abi.Status),
        meanings=abi.MEANINGS,
        dtypes=abi.DTYPES,
        fusions=builds[0].fusions,
        has_gpu=any(build.is_gpu for build in builds),
    )
    for header in resources.files("fuser.runtime").joinpath("executor").iterdir():
        files[f"executor/{header.name}"] = header.read_text("utf-8")
    files["CMakeLists.txt"] = fill(
        "bundle/cmake.j2",
        prefix=prefix,
        capacity=capacity,
        builds=builds,
        flags=toolchain.COMMON_FLAGS,
        manifest=abi.MANIFEST,
        isa_file=abi.ISA_FILE,
        checksums=abi.CHECKSUMS,
    )
    manifest = json.dumps(_manifest(prefix, symbols, builds), indent=1) + "\n"
    _write(folder, {abi.MANIFEST: manifest} | files)


def _check_request(
    fusions: Mapping[str, FusionDefinition | Jitted],
    isas: Sequence[str],
    prefix: str,
    examples: Mapping[str, object],
) -> None:
    if not isinstance(fusions, Mapping) or not fusions:
        raise FuserError('Give the fusions to export in a dict, such as {"softmax": fd}.')
    for name, fd in fusions.items():
        if not isinstance(name, str) or not name or re.search("[\0\ud800-\udfff]", name):
            raise FuserError(f"{name!r} cannot name a fusion: a C string must be able to hold it.")
        if not isinstance(fd, FusionDefinition | Jitted):
            raise FuserError(
                f"{name!r} is a {type(fd).__name__}, and no FusionDefinition or jitted function."
            )
    if not isinstance(examples, Mapping):
        raise FuserError('Give the examples in a dict, such as {"softmax": [[x], [x.T]]}.')
    for name in examples:
        if name not in fusions:
            raise FuserError(f"There are examples for {name!r}, but no such fusion.")
    for isa in isas:
        target_named(isa)
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", prefix):
        raise FuserError(f"The prefix {prefix!r} must be a name in C that starts with a letter.")


def _check_folder(folder: Path) -> None:
    """The user's own CMakeLists.txt must not be overwritten."""
    try:
        if folder.exists() and any(folder.iterdir()):
            manifest = folder / abi.MANIFEST
            if not manifest.is_file() or f'"{abi.KIND}"'.encode() not in manifest.read_bytes():
                raise FuserError(f"{folder} is neither empty nor a bundle. Choose another folder.")
    except OSError as error:
        raise FuserError(f"Cannot write a bundle: {error}") from error


def _write(folder: Path, files: Mapping[str, str]) -> None:
    """A file that is as it was keeps its date, so that a build does not compile it again."""
    try:
        for path in folder.glob("*/*"):
            name = path.relative_to(folder).as_posix()
            if _SOURCE.fullmatch(name) and name not in files:
                path.unlink()
        for name, text in files.items():
            path, contents = folder / name, text.encode(errors="backslashreplace")
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists() or path.read_bytes() != contents:
                path.write_bytes(contents)
    except OSError as error:
        raise FuserError(f"Cannot write a bundle: {error}") from error


def _symbols(names: Sequence[str], prefix: str) -> dict[str, str]:
    """A name that C can spell keeps its spelling. Others are made to fit, and numbered."""
    stems = {name: re.sub(r"\W", "_", name, flags=re.ASCII) for name in names}
    taken = {name for name, stem in stems.items() if name == stem}
    for name, wish in stems.items():
        if name != wish:
            number = 1
            while stems[name] in taken:
                number += 1
                stems[name] = f"{wish}_{number}"
            taken.add(stems[name])
    return {name: f"{prefix}_{stem}" for name, stem in stems.items()}


def _described(value: Value) -> dict[str, object]:
    """A size that is known only at run time is None, and so is the shape of a number."""
    shape = [sizes.known(size) for size in value.shape] if isinstance(value, TensorView) else None
    return {"dtype": value.dtype.value, "shape": shape}


def _manifest(prefix: str, symbols: Mapping[str, str], builds: Sequence[BundleBuild]) -> object:
    return {
        "kind": abi.KIND,
        "format": abi.FORMAT,
        "fuser": __version__,
        "prefix": prefix,
        "flags": toolchain.COMMON_FLAGS,
        "isas": {
            build.isa: {"kernel_flags": build.flags, "kernels": build.kernel_files}
            for build in builds
        },
        "fusions": {
            name: {
                "symbol": symbols[name],
                "keys": list(each.kernels),
                "inputs": [
                    _described(value) | {"written": parameter.written}
                    for value, parameter in zip(
                        each.fusion.inputs, each.variants[0].plan.parameters, strict=True
                    )
                ],
                "outputs": [_described(result.tensor) for result in each.fusion.results],
                "random_draws": each.random_draws,
            }
            for name, each in builds[0].exported.items()
        },
    }
