"""Run random programs against the reference, and shrink each failure to a script.

python -m tests.fuzz --programs 10000 --sanitize --jobs 2
python -m tests.fuzz --seconds 600 --target cuda
"""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.fuzz import preload


def main():
    parser = argparse.ArgumentParser(
        "python -m tests.fuzz",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--seed", type=int, default=0, help="that of the first program")
    parser.add_argument(
        "--target", choices=["c", "cuda", "gpu"], default="c", help="cuda is emulated, gpu is not"
    )
    parser.add_argument("--flows", action="store_true", help="loops, branches and indexed writes")
    parser.add_argument("--products", action="store_true", help="contractions, with their rows")
    parser.add_argument("--schedules", action="store_true", help="manual ones, legal and not")
    parser.add_argument("--fixed", action="store_true", help="define inputs with one call's sizes")
    parser.add_argument("--programs", type=int, default=sys.maxsize, help="stop after this many")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes run programs")
    parser.add_argument("--shrink-seconds", type=float, default=60, help="for each failure")
    parser.add_argument("--out", type=Path, default=Path("build/fuzz"), help="where scripts go")
    parser.add_argument("--coverage", action="store_true", help="count the ops and schedules")
    parser.add_argument("--plant", help="plant this bug, and stop once it is caught")
    parser.add_argument("--sanitize", action="store_true", help="run the C under ASan and UBSan")
    parser.add_argument("--batched", action="store_true", help="build only what runs, 32 at once")
    parser.add_argument("--replay", help="run this script, in place of random programs")
    options = parser.parse_args()
    if options.sanitize and options.target != "c":
        parser.error("--sanitize is for C. The CUDA emulator always makes checks of its own.")
    if options.batched and options.target != "c":
        parser.error("--batched is for C.")
    with tempfile.TemporaryDirectory(prefix="fuser-fuzz-") as folder:
        if options.sanitize:
            preload.install_runtime(Path(folder))
        # Not before now, as importing fuser loads its runtime.
        from tests.fuzz import campaign

        return campaign.run(options, folder)


if __name__ == "__main__":
    if "--sanitize" in sys.argv:
        preload.restart_with_asan()
    sys.exit(main())
