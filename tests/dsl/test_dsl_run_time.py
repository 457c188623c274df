"""Sizes, scalars and indices that only a call brings."""

import numpy as np
import pytest
from dsl_programs import assert_equal, counting, define

import fuser
from fuser import DataType, FusionDefinition
from fuser.errors import DefinitionError, InputError
from fuser.frontends.dsl.module import open_definitions

HERE = r"test_dsl_run_time.py:\d+"


def doubled(ops, x, n):
    x = ops.expand(ops.cast(x, DataType.Int8), [n])
    return ops.sum(ops.cat([x] * 4))


@pytest.mark.parametrize(
    ("program", "huge", "op"),
    [
        (lambda o, x, n: o.sum(o.expand(x, [n, n])), 2**32, "expand"),
        (lambda o, x, n: o.expand(x, [n, 2]) + 1.0, 2**61, "expand"),
        (lambda o, x, n: o.sum(o.pad(x, [n, n])), 2**63 - 1, "pad"),
        (lambda o, x, n: o.sum(o.pad(x, [n, n])), -(2**63), "pad"),
        (lambda o, x, n: o.sum(o.iota(n)[:, None] + o.iota(n)), 2**32, "add"),
        (doubled, 2**62, "cat"),
    ],
)
def test_a_size_that_would_wrap_is_refused(program, huge, op):
    x = np.ones(1, np.float32)
    fd = define(program, x, 3)
    for _ in range(2):  # before there is a plan, and with one
        with pytest.raises(InputError, match=rf"{HERE}: (the result of {op} is too large|{op}: )"):
            fd.execute([x, huge])
        fd.validate([x, 3])


def test_a_huge_size_that_fits_is_served():
    x = np.ones(1, np.float32)
    (corner,) = define(lambda o, x, n: o.expand(x, [n, n])[-2:, -2:] * 2.0, x, 3).execute(
        [x, 2**30]
    )
    assert_equal([corner], [np.full((2, 2), 2)])


@pytest.mark.parametrize(
    ("program", "dim", "size"),
    [
        (lambda o, x, i: o.gather(x * 2.0, i + 1, 1), 1, 4),
        (lambda o, x, i: o.embedding_fwd(i + 1, x), 0, 3),
        (lambda o, x, i: o.scatter(x, i + 1, 0.0, 1), 1, 4),
    ],
)
@pytest.mark.parametrize("bad", [-3, 9])
def test_a_bad_index_is_named_with_the_size(request, program, dim, size, bad):
    x, index = counting(3, 4), np.array([[0, 1], [bad - 1, 0]])
    # A GPU reports the error after the call's arguments are gone.
    on_cpu = request.config.getoption("target") == "c"
    details = f": the index is {bad}, and the size is {size}." if on_cpu else ""
    with pytest.raises(InputError, match=rf"{HERE}: \w+ got .* for axis {dim}{details}"):
        define(program, x, index).execute([x, index])


def test_errors_about_a_scalar_name_its_line():
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.iota(fd.define_scalar(DataType.Int)))
    with pytest.raises(InputError, match=rf"the float 1.5, but .*{HERE} defines it as a number"):
        fd.execute([1.5])
    with pytest.raises(InputError, match=rf"missing is defined at .*{HERE}"):
        fd.execute([])


def test_a_reshape_works_out_a_size_that_is_passed_as_minus_one():
    x = counting(4, 6)
    fd = define(lambda o, x, a, b: o.reshape(x, [a, 2, b]) + 1.0, x, 1, 1)
    for a, b in (3, 4), (-1, 4), (2, -1), (6, 2), (-1, 12):
        assert_equal(fd.validate([x, a, b]), [x.reshape(a, 2, b) + 1])
    for a, b in (-1, -1), (-1, 0), (-1, 5), (-2, 4):
        with pytest.raises(InputError, match=f"{HERE}: reshape"):
            fd.execute([x, a, b])


def test_an_expand_keeps_a_size_that_is_passed_as_minus_one():
    x = counting(3, 1)
    fd = define(lambda o, x, a, b: o.expand(x, [2, a, b]) + 1.0, x, 1, 1)
    for a, b, columns in (3, 5, 5), (-1, 5, 5), (-1, -1, 1):
        assert_equal(fd.validate([x, a, b]), [np.broadcast_to(x, (2, 3, columns)) + 1])


@pytest.mark.parametrize(
    "view",
    [
        lambda o, x: o.reshape(x, x.shape()),
        lambda o, x: o.reshape(o.reshape(x, [x.size(0), 2, 2]), [x.size(0), 4]),
        lambda o, x: o.slice(x, [0, 0], [x.size(0), 4]),
        lambda o, x: o.pad(x, [0, 0]),
    ],
)
def test_an_axis_that_a_view_passes_on_stretches_at_size_one(view):
    y = counting(3, 4)
    fd = define(lambda o, x, y: view(o, x) + y, y, y)
    for x in y, y[1:2]:
        assert_equal(fd.validate([x, y]), [x + y])
    with pytest.raises(InputError, match="sizes disagree"):
        fd.execute([y[:2], y])


def test_the_module_of_ops_acts_on_the_open_definition():
    open_definitions.set(())  # a test of errors leaves one open
    with FusionDefinition() as fd:
        with FusionDefinition() as inner:
            inner.add_output(fuser.ops.iota(2))
        fd.add_output(fuser.ops.add(fuser.ops.iota(3), 1))
    assert_equal(fd.execute([]) + inner.execute([]), [[1, 2, 3], [0, 1]])
    with pytest.raises(DefinitionError, match=f"{HERE}: ops.iota must be called inside"):
        fuser.ops.iota(3)
