"""`fuser.export`: writes the files of a bundle."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fuser._version import __version__
from fuser.codegen.definitions import fill
from fuser.codegen.syntax import comment
from fuser.dtypes import DataType
from fuser.errors import FuserError
from fuser.frontends.dsl.definition import FusionDefinition
from fuser.ir import sizes
from fuser.ir.nodes import TensorView, Value
from fuser.plan import Launch, Source
from fuser.runtime import toolchain
from fuser.targets import Cpu
from fuser.tools.export import abi
from fuser.tools.export.expressions import string_literal
from fuser.tools.export.plans import enumerator, write_plan
from fuser.tools.export.variants import Exported, compile_variants


class _Machine(NamedTuple):
    architecture: str
    # What CMake may call it.
    processors: str
    # What `__builtin_cpu_supports` must confirm. Every CPU with these has F16C too.
    features: tuple[str, ...] = ()


_AVX2 = ("avx2", "fma", "bmi", "bmi2")
_AVX512 = ("avx512f", "avx512vl", "avx512bw", "avx512dq", *_AVX2)
MACHINES = {
    "avx512": _Machine("x86_64", "x86_64|amd64|AMD64", _AVX512),
    "avx2": _Machine("x86_64", "x86_64|amd64|AMD64", _AVX2),
    "sse2": _Machine("x86_64", "x86_64|amd64|AMD64"),
    "neon": _Machine("aarch64", "aarch64|arm64"),
}
_SPARE_ENTRIES = 16
_LINE_FOLDER = re.compile(r'^(#line \d+ ").*/', re.MULTILINE)


def export(
    fusions: Mapping[str, FusionDefinition],
    directory: str | os.PathLike[str],
    *,
    isa: str | Sequence[str] | None = None,
    prefix: str = "fused",
    examples: Mapping[str, Sequence[Sequence[Any]]] | None = None,
) -> None:
    """Write the fusions as C sources, a header, a CMake file and a manifest.

    `isa` is avx512, avx2, sse2 or neon, or several of them; by default it is this CPU's. `prefix`
    names the library and starts its symbols. `examples` may give, for a name, lists of inputs
    whose layouts get kernels of their own.
    """
    isas = list(dict.fromkeys([isa] if isinstance(isa, str) else isa or [toolchain.host_cpu().isa]))
    examples = examples or {}
    _check_request(fusions, isas, prefix, examples)
    folder = Path(directory)
    _check_folder(folder)
    symbols = _symbols(list(fusions), prefix)
    builds = [
        _Build(
            each,
            prefix,
            symbols,
            {
                n: compile_variants(n, fd, examples.get(n, ()), Cpu(each))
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
    )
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
    fusions: Mapping[str, FusionDefinition],
    isas: Sequence[str],
    prefix: str,
    examples: Mapping[str, object],
) -> None:
    if not isinstance(fusions, Mapping) or not fusions:
        raise FuserError('Give the fusions to export in a dict, such as {"softmax": fd}.')
    for name, fd in fusions.items():
        if not isinstance(name, str) or not name or re.search("[\0\ud800-\udfff]", name):
            raise FuserError(f"{name!r} cannot name a fusion: a C string must be able to hold it.")
        if not isinstance(fd, FusionDefinition):
            raise FuserError(f"{name!r} is a {type(fd).__name__}, and no FusionDefinition.")
    if not isinstance(examples, Mapping):
        raise FuserError('Give the examples in a dict, such as {"softmax": [[x], [x.T]]}.')
    for name in examples:
        if name not in fusions:
            raise FuserError(f"There are examples for {name!r}, but no such fusion.")
    for isa in isas:
        if isa not in MACHINES:
            raise FuserError(f"The isa is {isa!r}. Choose from {', '.join(MACHINES)}.")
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
        for isa in MACHINES:
            for path in (*folder.glob(f"{isa}/kernel*.c"), *folder.glob(f"{isa}/fusions.c")):
                is_ours = re.fullmatch(r"kernel\d+|fusions", path.stem)
                if is_ours and f"{isa}/{path.name}" not in files:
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


def _manifest(prefix: str, symbols: Mapping[str, str], builds: Sequence[_Build]) -> object:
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


def _words(value: Value) -> str:
    if not isinstance(value, TensorView):
        return f"{value.dtype.value} number"
    shape = ("?" if (size := sizes.known(extent)) is None else str(size) for extent in value.shape)
    return f"{value.dtype.value} tensor of shape ({', '.join(shape)})"


def _dtype_row(dtype: DataType) -> str:
    limits = "0, 1" if dtype is DataType.Bool else "0, 0"
    if dtype.is_integer:
        macro = dtype.value.upper()
        highest = f"{macro}_MAX" if np.iinfo(dtype.numpy).max < 2**63 else "INT64_MAX"
        limits = f"{0 if dtype.is_unsigned else macro + '_MIN'}, {highest}"
    category = ("BOOLEAN", "INTEGER", "REAL", "COMPLEX")[dtype.category]
    return f'"{dtype.value}", {category}, {dtype.itemsize}, {dtype.real.itemsize}, {limits}'


class _Build:
    """The sources for one instruction set."""

    def __init__(
        self, isa: str, prefix: str, symbols: Mapping[str, str], exported: Mapping[str, Exported]
    ) -> None:
        self.isa, self._prefix, self.exported = isa, prefix, exported
        self.processors = MACHINES[isa].processors
        self.flags = toolchain.isa_flags(Cpu(isa))
        # By key: each source, and the symbol of each of its entry points.
        self._sources: dict[str, tuple[int, Source, dict[str, str]]] = {}
        self.entries: list[str] = []
        self.fusions = [self._fusion(name, symbols[name], each) for name, each in exported.items()]
        self.kernel_files = [f"{isa}/kernel{number}.c" for number in range(len(self._sources))]

    def files(self, capacity: int) -> dict[str, str]:
        files = {
            self.kernel_files[number]: fill(
                "bundle/kernel.j2", symbols=symbols, text=_LINE_FOLDER.sub(r"\1", source.text)
            )
            for number, source, symbols in self._sources.values()
        }
        files[f"{self.isa}/fusions.c"] = fill(
            "bundle/fusions.j2",
            isa=self.isa,
            prefix=self._prefix,
            architecture=MACHINES[self.isa].architecture,
            features=MACHINES[self.isa].features,
            dtype_rows=[(dtype, _dtype_row(dtype)) for dtype in abi.DTYPES],
            routines=[s for _, _, symbols in self._sources.values() for s in symbols.values()],
            fusions=self.fusions,
            entries=self.entries,
            capacity=capacity,
        )
        return files

    def _routine(self, source: Source, function: str) -> str:
        number, _, symbols = self._sources.setdefault(source.key, (len(self._sources), source, {}))
        return symbols.setdefault(function, f"{self._prefix}_kernel{number}_{function}")

    def _fusion(self, name: str, symbol: str, exported: Exported) -> dict[str, object]:
        plans = []
        for number, variant in enumerate(exported.variants):
            routines = [
                self._routine(variant.plan.sources[step.source], step.function)
                for step in variant.plan.steps
                if isinstance(step, Launch)
            ]
            lines = write_plan(variant, routines, exported.without_folders)
            plans.append((f"{symbol}_plan{number}", lines))
        kernels = []
        for number, (key, tried) in enumerate(exported.kernels.items()):
            kernel = f"{symbol}_entry{number}"
            spelled = "NULL" if key is None else string_literal(key)
            self.entries.append(f"{string_literal(name)}, {spelled}, {kernel}")
            note = comment("The fallback" if key is None else f"For {key}")
            kernels.append({"name": kernel, "comment": note, "plans": [plans[n][0] for n in tried]})

        fusion, parameters = exported.fusion, exported.variants[0].plan.parameters
        notes = [", which it writes to" * parameter.written for parameter in parameters]
        if exported.random_draws:
            notes[-2:] = ": the random seed", f": its offset; a call uses {exported.random_draws}"
        words = [f"  input {n}: {_words(v)}{notes[n]}" for n, v in enumerate(fusion.inputs)]
        words += [f"  output {n}: {_words(r.tensor)}" for n, r in enumerate(fusion.results)]
        return {
            "symbol": symbol,
            "literal": string_literal(name),
            "comments": [comment(line) for line in (ascii(name)[1:-1], *words)],
            "parameters": [
                f"{enumerator(p.dtype)}, {'FUSER_NUMBER' if p.rank is None else p.rank}, "
                f"{str(p.written).lower()}"
                for p in parameters
            ],
            "output_count": len(fusion.results),
            "plans": plans,
            "kernels": kernels,
        }
