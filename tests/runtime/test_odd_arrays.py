"""Arrays that are awkward in memory, through generated kernels and both NumPy front ends."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fuser

VALUES = np.arange(5 * 37, dtype=np.float32).reshape(5, 37)


def unaligned(_):
    x = np.zeros(VALUES.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(VALUES.shape)
    x[...] = VALUES
    return x


def read_only(_):
    return np.frombuffer(VALUES.tobytes(), np.float32).reshape(VALUES.shape)


def reversed_in_memory(_):
    return VALUES[::-1, ::-1].copy()[::-1, ::-1]


def byte_swapped(_):
    return VALUES.astype(VALUES.dtype.newbyteorder())


def field_of_records(_):
    records = np.zeros(VALUES.shape, [("tag", "u1"), ("value", "f4")])
    records["value"] = VALUES
    return records["value"]


def mapped(folder, mode="r+"):
    VALUES.tofile(folder / "values")
    return np.memmap(folder / "values", np.float32, mode, shape=VALUES.shape)


def mapped_read_only(folder):
    return mapped(folder, "r")


WRITABLE = [reversed_in_memory, mapped]
NOT_WRITABLE = [read_only, mapped_read_only, unaligned, byte_swapped, field_of_records]


def centre(x):
    return x - x.max(axis=1, keepdims=True)


def double(x):
    x *= 2


def through_dsl(x, in_place=False):
    with fuser.FusionDefinition() as fd:
        t = fd.define_tensor([-1, -1])
        if in_place:
            fd.add_output(t * 2, alias_input=t)
        else:
            fd.add_output(t - fd.ops.max(t, [1], keepdim=True))
    return next(iter(fd.execute([x])), None)


def through_jit(x, in_place=False):
    return fuser.jit(double if in_place else centre)(x)


@pytest.mark.parametrize("call", [through_dsl, through_jit])
@pytest.mark.parametrize("make", WRITABLE + NOT_WRITABLE)
def test_is_read(call, make, tmp_path):
    assert_array_equal(call(make(tmp_path)), centre(VALUES))


WRITTEN = [(call, make) for call in (through_dsl, through_jit) for make in WRITABLE]
# `jit` leaves these to NumPy.
WRITTEN += [(through_jit, make) for make in (unaligned, byte_swapped, field_of_records)]
REFUSED = [(through_dsl, make) for make in NOT_WRITABLE]
REFUSED += [(through_jit, make) for make in (read_only, mapped_read_only)]


@pytest.mark.parametrize(("call", "make"), WRITTEN)
def test_is_written(call, make, tmp_path):
    x = make(tmp_path)
    call(x, in_place=True)
    assert_array_equal(x, VALUES * 2)


@pytest.mark.parametrize(("call", "make"), REFUSED)
def test_is_refused_as_a_destination(call, make, tmp_path):
    x = make(tmp_path)
    with pytest.raises((fuser.FuserError, ValueError), match=r"read-only|unaligned"):
        call(x, in_place=True)
    assert_array_equal(x, VALUES)
