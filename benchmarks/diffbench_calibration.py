"""How often diff-bench catches a slower kernel, and how often it raises a false alarm.

    python -m benchmarks.diffbench_calibration [--runs 20] [--slowdown 5] [--measure time]

Each run is `diff-bench --quick` on the core set at size M. A wrapper of head's C compiler makes
one kernel do a share of its tasks twice. diff-bench is not told, and sees the same source. The
other kernels are the same on both sides, so any verdict on one of them is a false alarm.
"""

from __future__ import annotations

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from fuser import settings
from fuser.tools.workloads import CORE, Workload

# These have tasks enough for a share of them to be exact.
_VICTIMS = ("softmax", "bias_gelu", "row_sum", "layer_norm", "silu_mul", "rope", "rms_norm_bf16")
# Tasks that are in the cache may take less than their share of the time, so it spins for the rest.
# Few turns of that are needed, and a bound on them keeps it out of a count of instructions.
_REPEAT = (
    r"s|^int32_t (\w+)(\(const fuser_argument .*\)) \{{$|"
    r"__attribute__((noinline)) static int32_t quick_\1\2; "
    r"static int64_t now_\1(void) {{ int clock_gettime(int, void *); int64_t t[2]; "
    r"clock_gettime(1, t); return t[0] * 1000000000 + t[1]; }} "
    r"& const int64_t start = now_\1(); "
    r"const int32_t status = quick_\1(arguments, begin, end, scratch); "
    r"const int64_t stop = now_\1(), deadline = stop + (stop - start) * {percent} / 100; "
    r"quick_\1(arguments, end - ((end - begin) * {percent} + 50) / 100, end, scratch); "
    r"for (int turn = 0; turn < 100; turn++) if (now_\1() >= deadline) break; "
    r"return status; }} static int32_t quick_\1\2 {{|"
)
_WRAPPER = """\
for word; do
  case $word in *.c) grep -qxF -e {title} "$word" && sed -Ei {edit} "$word";; esac
done
exec {compiler} "$@"
"""


def title_of(workload: Workload) -> str:
    report = workload.define().inspect(workload.make_inputs(workload.medium))
    return report.kernels[0].source.splitlines()[0]


def titles() -> dict[str, str]:
    """The first line of each victim's source, which no other workload's may have."""
    found = {name: title_of(each) for name, each in CORE.items()}
    return {name: found[name] for name in _VICTIMS if [*found.values()].count(found[name]) == 1}


def slowed_sides(title: str, percent: int, folder: Path) -> list[str]:
    """Options for diff-bench. Base has the wrapper too, as it sways how the rest is compiled."""
    options = []
    for side, share in (("base", 0), ("head", percent)):
        words = {"title": title, "edit": _REPEAT.format(percent=share)}
        quoted = {key: shlex.quote(word) for key, word in words.items()}
        wrapper = folder / f"{side}.sh"
        wrapper.write_text(_WRAPPER.format(**quoted, compiler=shlex.join(settings.cc() or ["cc"])))
        options += [f"--{side}-env", f"CC={shlex.join(['sh', str(wrapper)])}"]
    return options


def diff_bench(folder: Path, *words: str) -> dict[str, Any]:
    """Outside a repository, both sides are the installed fuser and nothing is built."""
    command = [sys.executable, "-m", "fuser", "diff-bench", ".", *words, "--json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    report: dict[str, Any] = json.loads(done.stdout or "{}")
    if not report or report["problems"]:
        raise SystemExit(f"diff-bench failed:\n{done.stderr}")
    return report


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--first", type=int, default=0, help="the run to start from")
    parser.add_argument("--slowdown", type=int, default=5, help="in percent")
    parser.add_argument("--measure", choices=["time", "instructions"], help="as in diff-bench")
    arguments = parser.parse_args()
    options = [
        "--suite",
        "core",
        "--quick",
        *["--measure", arguments.measure] * bool(arguments.measure),
    ]
    victims, false_alarms = list(titles().items()), 0
    caught: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for run in range(arguments.first, arguments.first + arguments.runs):
            victim, title = victims[run % len(victims)]
            start = time.monotonic()
            report = diff_bench(folder, *slowed_sides(title, arguments.slowdown, folder), *options)
            times = {fusion["name"]: fusion["kernel_time"] for fusion in report["fusions"]}
            change = times[victim]
            others = [
                each for each in report["regressions"] if not each.startswith(f"{victim} runs")
            ]
            false_alarms += bool(others)
            caught[change["measure"]] += change["verdict"] == "slower"
            counted = sum(each["measure"] == "instructions" for each in times.values())
            print(
                f"{run:2}  {victim}: {change['verdict']} by {change['measure']}, "
                f"{change['ratio']:.3f}× [{change['low']:.3f}, {change['high']:.3f}]; "
                f"{counted} of {len(times)} counted; {time.monotonic() - start:.0f} s; "
                f"{'; '.join(others) or 'no false alarm'}",
                flush=True,
            )
    print(
        f"One kernel {arguments.slowdown}% slower was caught in {caught.total()} of "
        f"{arguments.runs} runs, {caught['instructions']} of them by instructions. "
        f"{false_alarms} had a false alarm."
    )
    return int(false_alarms > 0 or caught.total() < 0.9 * arguments.runs)


if __name__ == "__main__":
    sys.exit(main())
