"""A short seeded run of the fuzzer, and tests that its comparison is neither deaf nor jumpy."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fuser import DataType, FusionDefinition
from fuser.ir.reference import evaluate
from tests.fuzz import flows, products, schedules
from tests.fuzz.arrays import array
from tests.fuzz.batches import Builder
from tests.fuzz.compare import Mismatch, check
from tests.fuzz.generate import generate
from tests.fuzz.planted import BUGS
from tests.fuzz.shrink import shrink
from tests.fuzz.trials import outcomes
from tests.passes.support import optimized


@pytest.mark.parametrize("seed", range(24))
def test_random_program(seed):
    program = generate(seed)
    fd = program.define()
    for call in program.calls:
        assert not check(fd, program.inputs(call))["refused"], program.script()


@pytest.mark.parametrize("seed", range(24, 30))
def test_random_program_with_fixed_sizes(seed):
    program = generate(seed).with_fixed_sizes(2)
    assert not check(program.define(), program.inputs(2))["refused"], program.script()


@pytest.mark.parametrize("seed", range(16))
def test_random_loops_and_branches(seed):
    program = flows.generate(seed)
    fd = program.define()
    with program.limits():
        counts = [program.check(fd, program.inputs(call)) for call in program.calls]
    assert any(counts), program.script()


@pytest.mark.parametrize("seed", range(9))
def test_random_contractions(seed):
    program = products.generate(seed)
    with program.limits():
        assert not check(program.define(), program.inputs(2))["refused"], program.script()


def test_random_schedules():
    drawn = [schedules.generate(seed, "c") for seed in range(1, 200, 9)]
    found = outcomes(drawn, Builder)
    assert [each for each in found if isinstance(each, str)] == []
    assert 10 < sum(bool(each["ran"]) for each in found) < len(drawn)


def test_the_generator_reaches_every_op():
    missing = {name for name in dir(FusionDefinition().ops) if not name.startswith("_")}
    # Programs read shapes with a tensor's own `size`, and register no op of their own.
    missing -= {"at", "shape", "size", "tensor_sizes", "custom"}
    missing -= {op for seed in range(50) for op in flows.generate(seed).ops()} & {
        "for_loop",
        "while_loop",
        "cond",
        "item",
    }
    for seed in range(2000):
        if missing:
            missing.difference_update(generate(seed).ops())
    assert not missing


def defined(function):
    with FusionDefinition() as fd:
        fd.add_output(function(fd.ops, fd.define_tensor([-1])))
    return fd


def checked_against(function, kernel, x):
    return check(defined(function), [x], lambda inputs: [np.asarray(kernel(*inputs), np.float32)])


def nudged(values, ulps):
    return values + ulps * np.spacing(values)


X = array("float32", (1000,))


@pytest.mark.parametrize(
    ("function", "kernel"),
    [
        (lambda o, x: x / 3.0, lambda x: x * np.float32(1 / 3)),
        (lambda o, x: x * 0.0, np.zeros_like),
        (lambda o, x: o.exp(x), lambda x: nudged(np.exp(x), 64)),
        (lambda o, x: o.sum(x * x), lambda x: (x * x)[:-1].sum()),
        (lambda o, x: o.floor(o.exp(x)), lambda x: np.rint(np.exp(x))),
        (lambda o, x: o.sqrt(x), lambda x: np.sqrt(np.maximum(x, 0))),
        (lambda o, x: o.cast(o.cast(x, DataType.Half), DataType.Float), np.copy),
        (lambda o, x: x * 1.0, lambda x: x),
        (lambda o, x: -x, lambda x: np.negative(x, out=x).copy()),
    ],
)
def test_the_comparison_catches_small_errors(function, kernel):
    with pytest.raises(Mismatch):
        checked_against(function, kernel, X)


@pytest.mark.parametrize("ulps", [-4, 4])
def test_the_comparison_allows_what_the_contract_allows(ulps):
    def exp(x):
        return nudged(np.exp(x), ulps)

    x = array("float32", (1000,), values="whole")
    assert 0 in x
    counts = checked_against(lambda o, x: o.floor(o.exp(x)), lambda x: np.floor(exp(x)), x)
    assert 0 < counts["exact"] < 1
    counts = checked_against(lambda o, x: o.exp(x) - 1.0, lambda x: exp(x) - 1, x)
    assert counts["free"] == 0


def test_a_planted_bug_is_caught_and_shrunk():
    """In a pass, so that the evaluator can stand in for a C compiler."""

    def fails(program):
        try:
            fd = program.define()
            inputs = program.inputs(program.calls[0])
            check(fd, inputs, lambda given: evaluate(optimized(fd, given), given))
        except Exception as error:
            return isinstance(error, Mismatch)
        return False

    with BUGS["narrowing_cast"]:
        program = shrink(next(filter(fails, map(generate, range(200)))), fails)
        assert fails(program)
    assert not fails(program)
    assert len(program.ops()) <= 2


@pytest.mark.parametrize("bug", BUGS)
def test_what_a_bug_replaces_still_exists(bug):
    with BUGS[bug] as planted:
        assert getattr(BUGS[bug].target, BUGS[bug].attribute) is planted


def fuzzer(*arguments):
    command = [sys.executable, "-m", "tests.fuzz", *arguments]
    root = Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, capture_output=True, text=True)


@pytest.mark.parametrize("bug", ["overwritten", "reuse"])
def test_a_planted_bug_in_loops_is_soon_caught(bug, tmp_path):
    options = "--programs=60", "--shrink-seconds=0", f"--out={tmp_path}"
    done = fuzzer("--flows", f"--plant={bug}", *options)
    assert "Wrong values" in done.stdout, done.stdout + done.stderr


needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="the sanitized build needs gcc")


@needs_gcc
def test_a_sanitized_run(tmp_path):
    done = fuzzer("--sanitize", "--seed=24", "--programs=12", "--jobs=2", f"--out={tmp_path}")
    assert "12 passed (12 in a row)" in done.stdout, done.stdout + done.stderr


@needs_gcc
def test_the_sanitizer_sees_an_access_just_outside_each_kind_of_memory():
    done = fuzzer("--sanitize", "--replay=tests/fuzz/stray_accesses.py")
    lines = done.stdout.splitlines()
    assert len(lines) == 7, done.stdout + done.stderr
    assert all("Sanitizer found" in line for line in lines), done.stdout
