"""The sources of a bundle for one instruction set or one kind of GPU."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from fuser.codegen.definitions import fill
from fuser.codegen.syntax import comment, listed, string
from fuser.errors import FuserError
from fuser.ir import sizes
from fuser.ir.nodes import TensorView, Value
from fuser.plan import Launch, Source
from fuser.runtime.building import nvrtc, toolchain
from fuser.runtime.cuda.device import cubin
from fuser.targets import Cpu, Gpu, Target
from fuser.tools.export.plans import describe_plan
from fuser.tools.export.variants import Exported


class _Machine(NamedTuple):
    architecture: str
    # What CMake may call it.
    processors: str
    # Whether some CPUs of the architecture lack the instruction set.
    is_optional: bool = False


MACHINES = {
    "avx512": _Machine("x86_64", "x86_64|amd64|AMD64", True),
    "avx2": _Machine("x86_64", "x86_64|amd64|AMD64", True),
    "sse2": _Machine("x86_64", "x86_64|amd64|AMD64"),
    "neon": _Machine("aarch64", "aarch64|arm64"),
}
_ANY_HOST = _Machine("", "")
# The KiB of shared memory that a block can have, where that is not 99.
_SHARED_KIB = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227}
_LINE_FOLDER = re.compile(r'^(#line \d+ ").*/', re.MULTILINE)
_BYTES_A_LINE = 18


def target_named(isa: str) -> Target:
    if isa in MACHINES:
        return Cpu(isa)
    if not isinstance(isa, str) or not re.fullmatch("sm_[1-9][0-9]+", isa):
        raise FuserError(
            f"The isa is {isa!r}. Choose from {', '.join(MACHINES)}, or name a GPU, as in sm_90."
        )
    architecture = int(isa.removeprefix("sm_"))
    nvrtc.require(architecture)
    return Gpu(architecture, shared_bytes=_SHARED_KIB.get(architecture, 99) << 10)


def _words(value: Value) -> str:
    if not isinstance(value, TensorView):
        return f"{value.dtype.value} number"
    shape = ("?" if (size := sizes.known(extent)) is None else str(size) for extent in value.shape)
    return f"{value.dtype.value} tensor of shape ({', '.join(shape)})"


class BundleBuild:
    def __init__(
        self, isa: str, prefix: str, symbols: Mapping[str, str], exported: Mapping[str, Exported]
    ) -> None:
        self.isa, self._prefix, self.exported = isa, prefix, exported
        self._target, self._machine = target_named(isa), MACHINES.get(isa, _ANY_HOST)
        self.is_gpu, self.processors = isinstance(self._target, Gpu), self._machine.processors
        self.flags = toolchain.isa_flags(self._target) if isinstance(self._target, Cpu) else ()
        # By key: each source, and the symbol of each of its entry points.
        self._sources: dict[str, tuple[int, Source, dict[str, str]]] = {}
        self._declarations: dict[str, None] = {}
        self.entries: list[str] = []
        self.fusions = [self._fusion(name, symbols[name], each) for name, each in exported.items()]
        self.kernel_files = [f"{isa}/kernel{number}.c" for number in range(len(self._sources))]

    def files(self, capacity: int) -> dict[str, str]:
        files = {}
        for number, source, symbols in self._sources.values():
            path, text = self.kernel_files[number], _LINE_FOLDER.sub(r"\1", source.text)
            if isinstance(self._target, Gpu):
                code = cubin(source, self._target.architecture)
                starts = range(0, len(code), _BYTES_A_LINE)
                rows = (listed(code[start : start + _BYTES_A_LINE]) for start in starts)
                symbol = f"{self._prefix}_cubin{number}"
                files[path] = fill(
                    "bundle/cubin.j2", number=number, isa=self.isa, symbol=symbol, rows=rows
                )
                files[f"{path}u"] = text
            else:
                files[path] = fill("bundle/kernel.j2", symbols=symbols, text=text)
        files[f"{self.isa}/fusions.c"] = fill(
            "bundle/fusions.j2",
            isa=self.isa,
            is_gpu=self.is_gpu,
            has_flow=any(each.fusion.flow for each in self.exported.values()),
            prefix=self._prefix,
            architecture=self._machine.architecture,
            is_optional=self._machine.is_optional,
            declarations=self._declarations,
            fusions=self.fusions,
            entries=self.entries,
            capacity=capacity,
        )
        return files

    def _code(self, source: Source, step: Launch) -> str:
        """Declare what a launch runs, and give the value for its step."""
        number, _, symbols = self._sources.setdefault(source.key, (len(self._sources), source, {}))
        symbol = symbols.setdefault(step.function, f"{self._prefix}_kernel{number}_{step.function}")
        if not self.is_gpu:
            self._declarations[f"Routine {symbol};"] = None
            return symbol
        code, module = (f"{self._prefix}_{word}{number}" for word in ("cubin", "module"))
        fields = f"&{module}, {string(step.function)}, {str(step.cluster is not None).lower()}"
        lines = (
            f"extern const unsigned char {code}[];",
            f"static Module {module} = {{{code}, NULL}};",
            f"static Function {symbol} = {{{fields}, {{NULL}}}};",
        )
        self._declarations |= dict.fromkeys(lines)
        return f"&{symbol}"

    def _fusion(self, name: str, symbol: str, exported: Exported) -> dict[str, object]:
        plans = []
        for number, variant in enumerate(exported.variants):
            codes = [
                self._code(variant.plan.sources[step.source], step)
                for step in variant.plan.steps
                if isinstance(step, Launch)
            ]
            described = describe_plan(variant, codes, exported.without_folders)
            plans.append((f"{symbol}_plan{number}", described))
        kernels = []
        for number, (key, tried) in enumerate(exported.kernels.items()):
            kernel = f"{symbol}_entry{number}"
            spelled = "NULL" if key is None else string(key)
            self.entries.append(f"{string(name)}, {spelled}, {kernel}")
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
            "literal": string(name),
            "comments": [comment(line) for line in (ascii(name)[1:-1], *words)],
            "plans": plans,
            "kernels": kernels,
        }
