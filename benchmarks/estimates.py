"""Estimate what would limit each CUDA kernel on an H100. It needs NVRTC and nvdisasm, and no GPU.

python -m benchmarks.estimates
python -m benchmarks.estimates --write    # into docs/cuda.md
"""

import argparse
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import fuser
from fuser.tools.inspection.contents import Estimate
from fuser.tools.inspection.estimates import FEWEST_BYTES_IN_FLIGHT, MOST_INSTRUCTIONS_PER_BYTE
from fuser.tools.workloads import WORKLOADS, Operand, Shape, Workload

PAGE = Path(__file__).parents[1] / "docs" / "cuda.md"
LENGTHS = (64, 256, 1001, 4096, 16384, 50257, 65536, 262144)
ELEMENTS = 2**26
# A function that moves less of its fusion's bytes, such as a second stage, is not listed.
LEAST_SHARE = 0.05


class Row(NamedTuple):
    function: str
    estimate: Estimate
    # The bytes that all the fusion's functions move, over those of its inputs and outputs.
    traffic: float


def in_bfloat16(workload: Workload) -> Workload:
    """Statistics of rows and a loss stay in float32, as in training."""

    def narrowed(operand: Operand) -> Operand:
        is_data = operand.dtype == "float32" and "c" in operand.axes
        return replace(operand, dtype="bfloat16") if is_data else operand

    outputs = list(map(narrowed, workload.outputs))

    def program(ops: Any, *inputs: Any) -> Any:
        wide = (ops.cast(x, x.dtype().compute) for x in inputs)
        results = workload.program(ops, *wide)
        pairs = zip(results if isinstance(results, tuple) else [results], outputs, strict=True)
        return tuple(ops.cast(x, fuser.DataType(operand.dtype)) for x, operand in pairs)

    inputs = list(map(narrowed, workload.inputs))
    return replace(workload, inputs=inputs, outputs=outputs, program=program)


ROW_KERNELS = {
    name: in_bfloat16(WORKLOADS[name])
    for name in ("softmax", "layer_norm", "rms_norm_bf16", "cross_entropy", "softmax_backward")
}


def rows_of(workload: Workload, shape: Shape) -> list[Row]:
    sizes = dict(zip(workload.axes, shape, strict=True))
    inputs = [(operand.shape(sizes), operand.dtype) for operand in workload.inputs]
    report = workload.define().inspect(inputs, "cuda", assembly=True)
    found = [
        (name, each.estimate)
        for kernel in report.kernels
        for name in kernel.launches
        for each in kernel.resources
        if each.function == name and each.estimate
    ]
    if not found:
        raise fuser.ToolchainError("Estimates need nvdisasm: pip install 'fuser[cuda]'")
    moved = sum(estimate.bytes_moved for _, estimate in found)
    traffic = moved / sum(workload.bytes_moved(shape))
    return [Row(name, e, traffic) for name, e in found if e.bytes_moved >= LEAST_SHARE * moved]


def row_shape(length: int) -> Shape:
    return ELEMENTS // length, length


def _table(
    headings: Sequence[str], lines: Sequence[Sequence[str]], numbers: range
) -> Iterator[str]:
    rule = ["--:" if n in numbers else "---" for n in range(len(headings))]
    for cells in (headings, rule, *lines):
        yield "|" + "|".join(cell if cells is rule else f" {cell} " for cell in cells) + "|"


def tables() -> Iterator[str]:
    yield (
        f"Estimates, not measurements. The targets are at most {MOST_INSTRUCTIONS_PER_BYTE:.1f} "
        f"instructions a byte, and at least {FEWEST_BYTES_IN_FLIGHT >> 10} KiB in flight."
    )
    lines = [
        (
            workload.title if number == 0 else "",
            f"`{function}`",
            f"{estimate.instructions_per_byte:.1f}",
            f"{estimate.resident_threads:,}",
            f"{estimate.bytes_in_flight / 1024:.0f}",
            f"{traffic:.2f}" if number == 0 else "",
            estimate.limiter,
        )
        for workload in WORKLOADS.values()
        for number, (function, estimate, traffic) in enumerate(rows_of(workload, workload.large))
    ]
    figures = ("Instructions a byte", "Threads", "KiB in flight", "Traffic", "Limit")
    yield ""
    yield from _table(("Workload, at size L", "Function", *figures), lines, range(2, 6))

    yield ""
    yield "Rows of bfloat16: instructions a byte, and KiB in flight. Bold misses a target."
    lines = [
        (f"{length:,}", *(_cell(rows_of(w, row_shape(length))) for w in ROW_KERNELS.values()))
        for length in LENGTHS
    ]
    titles = [workload.title.removesuffix(", bfloat16") for workload in ROW_KERNELS.values()]
    yield ""
    yield from _table(("Length", *titles), lines, range(len(titles) + 1))


def _cell(rows: Sequence[Row]) -> str:
    estimate = max((row.estimate for row in rows), key=lambda each: each.bytes_moved)
    text = f"{estimate.instructions_per_byte:.1f}; {estimate.bytes_in_flight / 1024:.0f}"
    return text if estimate.limiter == "memory" else f"**{text}**"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--write", action="store_true", help=f"put the tables into {PAGE.name}")
    write, text = parser.parse_args().write, "\n".join(tables())
    print(text)
    if write:
        block = re.compile(r"(<!-- begin estimates -->\n).*?(<!-- end estimates -->)", re.DOTALL)
        PAGE.write_text(block.sub(lambda found: f"{found[1]}{text}\n{found[2]}", PAGE.read_text()))


if __name__ == "__main__":
    main()
