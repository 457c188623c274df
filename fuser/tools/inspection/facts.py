"""A kernel's figures and a loop's place in sentences, for the terminal and the page alike."""

from __future__ import annotations

from fuser.tools.common.words import count, duration, size
from fuser.tools.inspection.contents import Kernel, Loop, Stretch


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
    facts += [
        f"Estimated for an H100, {each.function} takes {guess.instructions_per_byte:.1f} "
        f"instructions a byte, with {count(guess.resident_threads, 'thread')} and "
        f"{size(guess.bytes_in_flight)} in flight on each multiprocessor. "
        f"Its limit would be {guess.limiter}."
        for each in kernel.resources
        if (guess := each.estimate)
    ]
    if timing := kernel.timing:
        facts.append(
            f"Takes {duration(timing.seconds)}: {timing.bytes_per_second / 1e9:.1f} GB/s, "
            f"{timing.share_of_limit:.0%} of this machine's streaming limit."
        )
    return facts


def stretch_facts(stretch: Stretch) -> str:
    what = f"piece {stretch.piece} is compiled from here"
    if stretch.piece is None:
        what = f"{'this loop stays ' * stretch.is_loop}in Python: {stretch.cause}"
    return f"{stretch.path}:{stretch.line}: {what}."


def loop_facts(loop: Loop) -> str:
    place = f"is part of kernel {loop.kernel}"
    if loop.kernel is None:
        place = f"repeats its kernels, since {loop.repeats_because}"
    turns = f"have {' and '.join(loop.parallel)}"
    if not loop.parallel:
        turns = f"run one after another, since {loop.serial_because}"
    return f"The loop at {loop.path}:{loop.line} {place}. Its turns {turns}."
