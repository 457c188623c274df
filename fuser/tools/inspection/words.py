"""Numbers and arguments as people read them."""

from __future__ import annotations

from fuser.arguments import Argument, TensorInfo
from fuser.tools.inspection.arrays import row_major
from fuser.tools.inspection.report import Kernel


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def size(amount: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if amount < 1000:
            return f"{amount:.3g} {unit}"
        amount /= 1024
    return f"{amount:,.2f} GiB"


def duration(seconds: float) -> str:
    for unit, scale in (("ns", 1e9), ("µs", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.2f} s"


def argument(value: Argument) -> str:
    if not isinstance(value, TensorInfo):
        return repr(value)
    steps = zip(value.shape, value.strides, row_major(value.shape), strict=True)
    is_plain = 0 in value.shape or all(n == 1 or ours == dense for n, ours, dense in steps)
    strides = "" if is_plain else f" with strides {list(value.strides)}"
    return f"{value.dtype.value}{list(value.shape)}{strides}"


def kernel_facts(kernel: Kernel) -> list[str]:
    """Sentences on what a kernel moves, runs, needs and takes."""
    facts = [
        f"Reads {size(kernel.bytes_read)} and writes {size(kernel.bytes_written)}.",
        f"Routines that run at these sizes: {', '.join(kernel.launches) or 'none'}.",
    ]
    if kernel.instructions is not None:
        facts.append(f"Compiles to {count(kernel.instructions, 'instruction')}.")
    facts += [
        f"{each.function} needs {count(each.registers, 'register')} and "
        f"{size(each.shared_bytes)} of shared memory, and spills {size(each.spill_bytes)}."
        for each in kernel.resources
    ]
    if timing := kernel.timing:
        facts.append(
            f"Takes {duration(timing.seconds)}: {timing.bytes_per_second / 1e9:.1f} GB/s, "
            f"{timing.share_of_limit:.0%} of this machine's streaming limit."
        )
    return facts
