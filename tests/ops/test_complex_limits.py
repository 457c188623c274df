"""Complex functions where a part is infinite, NaN, or about to overflow. NumPy follows Annex G."""

import numpy as np
import pytest

from fuser import DataType, FusionDefinition
from fuser.ops.table import OPS

NAMES = (
    "sqrt exp log log10 acos acosh asin asinh atan atanh sigmoid sinh cosh tanh sin cos tan sign"
)


@pytest.mark.parametrize("dtype", [DataType.ComplexFloat, DataType.ComplexDouble], ids=str)
def test_every_pair_of_limits(dtype):
    info = np.finfo(dtype.numpy)
    sizes = np.array([0, 0.3, 2, 4, np.log(info.max) + 0.4, 1e4, 0.9 * info.max, np.inf])
    parts = np.concatenate([sizes, -sizes, [np.nan]])
    z = np.empty((len(parts), len(parts)), dtype.numpy)
    z.real, z.imag = parts[:, None], parts
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1], True, dtype)
        for name in NAMES.split():
            fd.add_output(getattr(fd.ops, name)(x))
    z = z.ravel()
    for name, found in zip(NAMES.split(), fd.execute([z]), strict=True):
        with np.errstate(all="ignore"):
            exact = OPS[name].reference(z.astype(np.clongdouble)).astype(z.dtype)
            size = np.maximum(*(np.nan_to_num(abs(p), posinf=0) for p in (exact.real, exact.imag)))
            # The sign of a zero tells the side of a branch cut. Beside a NaN it is unspecified.
            signed = ~np.isnan(z) & name.startswith(("a", "log", "sqrt"))
            for ours, theirs in ((found.real, exact.real), (found.imag, exact.imag)):
                ours, theirs = (np.where(np.isnan(exact), abs(p), p) for p in (ours, theirs))
                right = (ours == theirs) | (abs(ours - theirs) <= 8 * info.eps * size + info.tiny)
                right |= np.isnan(ours) & np.isnan(theirs)
                right &= ~signed | (np.signbit(ours) == np.signbit(theirs))
                assert right.all(), (name, z[~right][:3], found[~right][:3], exact[~right][:3])
