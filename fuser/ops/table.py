"""The elementwise ops. One row holds all that is known of an op."""

from __future__ import annotations

import enum
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fuser.dtypes import Category, DataType
from fuser.ops import references as ref


class TypeRule(enum.Enum):
    """How the DSL picks an op's dtypes. To widen is to turn Half and BFloat16 into Float."""

    COMMON = "the common dtype, widened"
    FLOAT = "the common dtype, widened; Float for integers and Bool"
    FULL_FLOAT = "the common dtype, which must be Float or Double"
    KEEP = "the first operand's dtype"
    REAL = "the operand's dtype; that of its parts if it is complex"
    PREDICATE = "Bool"
    COMPARE = "Bool; compared in the common dtype"
    LOGICAL = "Bool; operands are cast to Bool"
    COMPLEX = "the complex dtype of two equal real dtypes"
    WHERE = "the common dtype of the last two operands; the first is Bool"
    EXPLICIT = "given by the caller"


class Op(NamedTuple):
    name: str
    arity: int
    rule: TypeRule
    # The categories that operands may have once `rule` has converted them.
    accepts: frozenset[Category]
    reference: Callable[..., Any]
    # In kernel primitives, so that it serves scalars, vectors and CUDA.
    lower: Callable[..., Any]
    # Roughly, instructions for each float32 vector.
    cost: int
    # Whether `fd.ops` offers it.
    public: bool = True
    # `lower` for complex operands.
    lower_complex: Callable[..., Any] | None = None
    # A shorter `lower` with the same bits, for an operand that is never above 0.
    lower_nonpositive: Callable[..., Any] | None = None
    # The result fits the operands' dtype without rounding or wrapping.
    exact: bool = False
    # `lower` takes the result's `dtype` as a keyword.
    typed: bool = False
    # A rule of `derivatives.py`. None if the result is no real number, or only ever jumps.
    derivative: Callable[..., Any] | None = None
    # An op with the same values, from which this one differs only in its derivative.
    same_as: str | None = None

    def evaluate(self, *arrays: Any, dtype: DataType) -> ref.Array:
        """Compute a result of `dtype` in NumPy, from operands that are already converted."""
        operands = [_widened(np.asarray(array)) for array in arrays]
        keywords = {"dtype": dtype} if self.rule is TypeRule.EXPLICIT else {}
        with np.errstate(all="ignore"):
            return np.asarray(self.reference(*operands, **keywords)).astype(dtype.numpy)


def _widened(array: ref.Array) -> ref.Array:
    is_narrow = array.dtype.name.startswith(("float8", "float16", "bfloat16"))
    return array.astype(np.float32) if is_narrow else array


def _lazy(path: str) -> Callable[..., Any]:
    """A function of this package. A warm process defines programs but never lowers them."""
    module, name = f"{__package__}.{path}".rsplit(".", 1)
    return lambda *args, **kwargs: getattr(importlib.import_module(module), name)(*args, **kwargs)


def _row(
    name: str,
    arity: int,
    rule: TypeRule,
    accepts: str,
    reference: Callable[..., Any],
    module: str,
    cost: int,
    flat: bool = False,
    **flags: Any,
) -> Op:
    """`accepts` has the categories' initials, and `module` has a function named as the op.

    So has `derivatives`, if the op takes and gives real numbers and its slope is not `flat`.
    """
    categories = frozenset(c for c in Category if c.name[0].lower() in accepts)
    function = f"{name}_" if name in ("abs", "complex", "pow", "round", "set") else name
    if "f" in accepts and not flat and rule not in (COMPARE, PREDICATE, TypeRule.COMPLEX):
        flags["derivative"] = _lazy(f"derivatives.{function}")
    if "c" in accepts:
        flags["lower_complex"] = _lazy(f"complexes.{function}")
    return Op(
        name, arity, rule, categories, reference, _lazy(f"{module}.{function}"), cost, **flags
    )


COMMON, FLOAT, KEEP, COMPARE = TypeRule.COMMON, TypeRule.FLOAT, TypeRule.KEEP, TypeRule.COMPARE
PREDICATE, LOGICAL, EXPLICIT = TypeRule.PREDICATE, TypeRule.LOGICAL, TypeRule.EXPLICIT

# fmt: off
_ROWS = (
    _row("set", 1, KEEP, "bifc", np.copy, "arithmetic", 0, exact=True),
    _row("segment_set", 1, KEEP, "bifc", np.copy, "arithmetic", 0, exact=True),
    _row("stop_gradient", 1, KEEP, "bifc", np.copy, "arithmetic", 0, exact=True, flat=True,
         same_as="set"),
    _row("cast", 1, EXPLICIT, "bifc", ref.cast, "casts", 1, public=False, typed=True, exact=True),
    _row("where", 3, TypeRule.WHERE, "bifc", np.where, "arithmetic", 1, exact=True),

    _row("neg", 1, COMMON, "ifc", np.negative, "arithmetic", 1),
    _row("add", 2, COMMON, "bifc", np.add, "arithmetic", 1),
    _row("sub", 2, COMMON, "ifc", np.subtract, "arithmetic", 1),
    _row("mul", 2, COMMON, "bifc", np.multiply, "arithmetic", 1),
    # A product that is 0 wherever the first factor is, whatever the second.
    _row("masked_mul", 2, COMMON, "f", lambda a, b: np.where(a == 0, a, a * b), "arithmetic", 3,
         public=False),
    _row("div", 2, COMMON, "ifc", ref.div, "arithmetic", 5),
    _row("truediv", 2, FLOAT, "fc", np.true_divide, "arithmetic", 5),
    _row("reciprocal", 1, FLOAT, "fc", lambda x: 1 / x, "arithmetic", 5),
    _row("sqrt", 1, FLOAT, "fc", np.sqrt, "arithmetic", 6),
    _row("rsqrt", 1, FLOAT, "fc", lambda x: 1 / np.sqrt(x), "arithmetic", 11),
    _row("mod", 2, COMMON, "if", np.fmod, "division", 50, exact=True),
    _row("fmod", 2, COMMON, "if", np.fmod, "division", 50, exact=True),
    _row("remainder", 2, COMMON, "if", np.remainder, "division", 60),
    _row("floor_divide", 2, COMMON, "if", np.floor_divide, "division", 80, flat=True),
    _row("ceildiv", 2, COMMON, "i", ref.ceildiv, "division", 30, public=False),
    _row("gcd", 2, COMMON, "i", np.gcd, "division", 300),
    _row("pow", 2, COMMON, "ifc", ref.power, "powers", 70),
    _row("broadcast_size", 2, COMMON, "i", lambda a, b: np.where(a == 1, b, a), "arithmetic", 2,
         public=False, exact=True),

    _row("maximum", 2, COMMON, "bif", np.maximum, "arithmetic", 3, exact=True),
    _row("minimum", 2, COMMON, "bif", np.minimum, "arithmetic", 3, exact=True),
    _row("clamp_min", 2, COMMON, "f", np.maximum, "arithmetic", 3, exact=True, public=False,
         same_as="maximum"),
    _row("clamp_max", 2, COMMON, "f", np.minimum, "arithmetic", 3, exact=True, public=False,
         same_as="minimum"),
    _row("fmax", 2, COMMON, "bif", np.fmax, "arithmetic", 3, exact=True),
    _row("fmin", 2, COMMON, "bif", np.fmin, "arithmetic", 3, exact=True),
    _row("relu", 1, KEEP, "bif", lambda x: np.where(x < 0, 0, x), "arithmetic", 1, exact=True),
    _row("abs", 1, TypeRule.REAL, "bifc", np.abs, "arithmetic", 1),
    _row("sign", 1, KEEP, "bifc", ref.sign, "arithmetic", 5, exact=True, flat=True),
    _row("copysign", 2, FLOAT, "f", np.copysign, "arithmetic", 3, exact=True),
    _row("nextafter", 2, TypeRule.FULL_FLOAT, "f", np.nextafter, "arithmetic", 150),
    _row("ceil", 1, KEEP, "bif", ref.whole(np.ceil), "arithmetic", 1, exact=True, flat=True),
    _row("floor", 1, KEEP, "bif", ref.whole(np.floor), "arithmetic", 1, exact=True, flat=True),
    _row("round", 1, KEEP, "bif", ref.whole(np.rint), "arithmetic", 1, exact=True, flat=True),
    _row("trunc", 1, KEEP, "bif", ref.whole(np.trunc), "arithmetic", 1, exact=True, flat=True),
    _row("frac", 1, KEEP, "if", lambda x: x - ref.whole(np.trunc)(x), "arithmetic", 2, exact=True),

    _row("eq", 2, COMPARE, "bifc", np.equal, "logic", 1),
    _row("ne", 2, COMPARE, "bifc", np.not_equal, "logic", 1),
    _row("lt", 2, COMPARE, "bif", np.less, "logic", 1),
    _row("le", 2, COMPARE, "bif", np.less_equal, "logic", 1),
    _row("gt", 2, COMPARE, "bif", np.greater, "logic", 1),
    _row("ge", 2, COMPARE, "bif", np.greater_equal, "logic", 1),
    _row("isfinite", 1, PREDICATE, "bifc", np.isfinite, "logic", 2),
    _row("isinf", 1, PREDICATE, "bifc", np.isinf, "logic", 2),
    _row("isnan", 1, PREDICATE, "bifc", np.isnan, "logic", 1),
    _row("isneginf", 1, PREDICATE, "bif", np.isneginf, "logic", 1),
    _row("isposinf", 1, PREDICATE, "bif", np.isposinf, "logic", 1),
    _row("isreal", 1, PREDICATE, "bifc", np.isreal, "logic", 1),
    _row("signbit", 1, PREDICATE, "bif", np.signbit, "logic", 1),
    _row("logical_not", 1, LOGICAL, "b", np.logical_not, "logic", 1),
    _row("logical_and", 2, LOGICAL, "b", np.logical_and, "logic", 1),
    _row("logical_or", 2, LOGICAL, "b", np.logical_or, "logic", 1),
    _row("logical_xor", 2, LOGICAL, "b", np.logical_xor, "logic", 1),
    _row("bitwise_not", 1, KEEP, "bi", np.invert, "logic", 1),
    _row("bitwise_and", 2, COMMON, "bi", np.bitwise_and, "logic", 1, exact=True),
    _row("bitwise_or", 2, COMMON, "bi", np.bitwise_or, "logic", 1, exact=True),
    _row("bitwise_xor", 2, COMMON, "bi", np.bitwise_xor, "logic", 1, exact=True),
    _row("bitwise_left_shift", 2, COMMON, "i", np.left_shift, "logic", 4),
    _row("bitwise_right_shift", 2, COMMON, "i", np.right_shift, "logic", 4, exact=True),
    _row("logical_right_shift", 2, COMMON, "i", ref.logical_right_shift, "logic", 4, typed=True),

    _row("exp", 1, FLOAT, "fc", np.exp, "exponentials", 17,
         lower_nonpositive=_lazy("exponentials.exp_nonpositive")),
    _row("exp2", 1, FLOAT, "fc", np.exp2, "exponentials", 18),
    _row("expm1", 1, FLOAT, "fc", np.expm1, "exponentials", 20),
    _row("sigmoid", 1, FLOAT, "fc", ref.sigmoid, "exponentials", 20),
    _row("silu", 1, KEEP, "f", lambda x: x * ref.sigmoid(x), "exponentials", 21),
    _row("sinh", 1, FLOAT, "fc", np.sinh, "exponentials", 32),
    _row("cosh", 1, FLOAT, "fc", np.cosh, "exponentials", 22),
    _row("tanh", 1, FLOAT, "fc", np.tanh, "exponentials", 16),
    _row("log", 1, FLOAT, "fc", np.log, "logarithms", 20),
    _row("log2", 1, FLOAT, "fc", np.log2, "logarithms", 20),
    _row("log10", 1, FLOAT, "fc", np.log10, "logarithms", 20),
    _row("log1p", 1, FLOAT, "fc", np.log1p, "logarithms", 24),
    _row("logaddexp", 2, FLOAT, "f", np.logaddexp, "logarithms", 50),
    _row("asinh", 1, FLOAT, "fc", np.arcsinh, "logarithms", 55),
    _row("acosh", 1, FLOAT, "fc", np.arccosh, "logarithms", 45),
    _row("atanh", 1, FLOAT, "fc", np.arctanh, "logarithms", 40),
    _row("sin", 1, FLOAT, "fc", np.sin, "trigonometry", 20),
    _row("cos", 1, FLOAT, "fc", np.cos, "trigonometry", 20),
    _row("tan", 1, FLOAT, "fc", np.tan, "trigonometry", 35),
    _row("asin", 1, FLOAT, "fc", np.arcsin, "trigonometry", 28),
    _row("acos", 1, FLOAT, "fc", np.arccos, "trigonometry", 28),
    _row("atan", 1, FLOAT, "fc", np.arctan, "trigonometry", 24),
    _row("atan2", 2, FLOAT, "f", np.arctan2, "trigonometry", 36),
    _row("hypot", 2, FLOAT, "f", np.hypot, "powers", 25),
    _row("cbrt", 1, FLOAT, "f", np.cbrt, "powers", 150),
    _row("erf", 1, FLOAT, "f", ref.erf, "special", 24),
    _row("erfc", 1, FLOAT, "f", ref.erfc, "special", 45),
    _row("erfinv", 1, FLOAT, "f", ref.erfinv, "special", 400),
    _row("erfcinv", 1, FLOAT, "f", ref.erfcinv, "special", 400),
    _row("lgamma", 1, FLOAT, "f", ref.lgamma, "special", 300),

    _row("real", 1, TypeRule.REAL, "bifc", np.real, "arithmetic", 0, exact=True),
    _row("imag", 1, TypeRule.REAL, "c", np.imag, "complexes", 0),
    _row("conj", 1, KEEP, "bifc", np.conj, "arithmetic", 1, exact=True),
    _row("complex", 2, TypeRule.COMPLEX, "f", ref.make_complex, "complexes", 0),

    # Operands are the seed, the offset and the element's row-major index.
    _row("random_uniform", 3, EXPLICIT, "i", ref.random_uniform, "philox", 110,
         public=False, typed=True),
    _row("random_normal", 3, EXPLICIT, "i", ref.random_normal, "philox", 160,
         public=False, typed=True),
)
# fmt: on

OPS: dict[str, Op] = {op.name: op for op in _ROWS}
