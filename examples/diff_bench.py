"""See what one rule of the compiler does to a kernel.

The base side chooses each group's extent by name alone, and the head side takes the simplest. The
loop's bound goes from a * b * c (i0 * i1 * i2) to d * e (i3 * i4), and the results stay the same.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

model = Path(__file__).resolve().with_name("diff_bench_model.py")
command = [sys.executable, "-m", "fuser", "diff-bench", "."]
command += ["--base-options", "representative=name", "--suite", str(model), "--code-only"]

# Within fuser's own repository, diff-bench would first build the working tree.
with tempfile.TemporaryDirectory() as folder:
    subprocess.run(command, cwd=folder, check=True)
