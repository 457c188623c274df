"""Views, against NumPy. The wide sweeps interpret the IR; each family also runs compiled."""

import contextlib
import itertools
import math

import numpy as np
import pytest
from dsl_programs import assert_equal, counting, define, interpret, run
from hypothesis import given, settings
from hypothesis import strategies as st

from fuser import DataType, FuserError, FusionDefinition
from fuser.errors import DefinitionError, InputError
from fuser.frontends.dsl.definition import fusion_of
from fuser.ir.domains import Split
from fuser.ir.printer import format_scalar
from fuser.ir.sizes import INTEGER_SIZE_OPS, SIZE_OPS
from fuser.ops.table import OPS

BOUNDS = [None, -(2**63), -7, -3, -1, 0, 1, 2, 5, 9, 2**63 - 1]


def result_of(program, *inputs, static=False):
    return fusion_of(define(program, *inputs, static=static)).results[0].tensor


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("step", [1, 2, -1, -3, 2**63 - 1, -(2**63)])
def test_constant_slices_follow_python(step, static):
    slices = [slice(start, stop, step) for start, stop in itertools.product(BOUNDS, BOUNDS)]
    for x in map(counting, (0, 1, 5)):
        fd = define(lambda ops, x: [x[s] for s in slices], x, static=static)
        assert_equal(interpret(fd, [x]), [x[s] for s in slices])


def test_run_time_slices_follow_python():
    def program(ops, x, start, stop, step):
        return ops.slice(x, [start], [stop], [step]) + 1, x[start:stop:-2] + 1

    fd = define(program, counting(5), 0, 0, 1)
    for n, start, stop, step in itertools.product((0, 1, 5), BOUNDS[1:], BOUNDS[1:], (1, 3)):
        x = counting(n)
        want = [x[start:stop:step] + 1, x[start:stop:-2] + 1]
        assert_equal(fd.execute([x, start, stop, step]), want)
    assert_equal(fd.execute([x, 1, 5, 2**63 - 1])[:1], [[2]])


def test_subscripts():
    def program(x):
        return [x[1], x[-1, ::2], x[..., None, 2], x[None, :, 1:, -2], x[()], x[1, 2, 3], x[:0]]

    x = counting(2, 3, 4)
    assert_equal(run(lambda ops, x: program(x), x), program(x))


def test_slices_that_need_no_clamp_have_none():
    x = counting(4, 6)
    whole = result_of(lambda ops, x: ops.slice(x, [0, 0], [x.size(0), 2**63 - 1]), x)
    assert not whole.domain.transforms
    programs = {
        "i2": lambda ops, x, n: ops.slice(x, [0, 0], [x.size(0), n], manual_normalization=1),
        "i1": lambda ops, x, n: x[:, ::-1],
    }
    for extent, program in programs.items():
        assert [format_scalar(size) for size in result_of(program, x, 2).shape] == ["i0", extent]
    half = result_of(lambda ops, x: x[:, x.size(1) // 2 :], x).shape[1]
    assert "max" not in format_scalar(half) and "min" not in format_scalar(half)


@st.composite
def reshapes(draw):
    factors = draw(st.lists(st.sampled_from([0, 1, 1, 2, 2, 2, 3, 3, 5]), max_size=5))

    def grouped():
        order = draw(st.permutations(factors)) if draw(st.booleans()) else factors
        cuts = sorted(draw(st.lists(st.integers(0, len(order)), max_size=3)))
        return [math.prod(order[a:z]) for a, z in itertools.pairwise([0, *cuts, len(order)])]

    old, new = grouped(), grouped()
    declared = [draw(st.sampled_from([size, -1])) for size in old]
    spellings = [draw(st.sampled_from(["constant", "input", "size"])) for _ in new]
    if 0 not in new and draw(st.booleans()):
        spellings[draw(st.integers(0, len(new) - 1))] = "infer"
    return old, declared, new, spellings


def check_reshape(case, execute):
    old, declared, new, spellings = case
    inputs = [counting(*old)]
    with FusionDefinition() as fd:
        x, shape = fd.define_tensor(declared), []
        for size, spelling in zip(new, spellings, strict=True):
            if spelling == "input":
                shape.append(fd.define_scalar(DataType.Int))
                inputs.append(size)
            elif spelling == "size" and size in old:
                shape.append(x.size(old.index(size)))
            else:
                shape.append(-1 if spelling == "infer" else size)
        fd.add_output(fd.ops.reshape(x, shape) + 1)
    assert_equal(execute(fd, inputs), [inputs[0].reshape(new) + 1])


@settings(max_examples=400)
@given(reshapes())
def test_reshape_follows_numpy(case):
    check_reshape(case, interpret)


@settings(max_examples=20)
@given(reshapes())
def test_compiled_reshape_follows_numpy(case):
    check_reshape(case, FusionDefinition.execute)


def test_reshape_is_decomposed_symbolically():
    with FusionDefinition() as fd:
        vector, cube, x = (fd.define_tensor(s) for s in ([-1], [-1, -1, -1], [-1, -1, 768]))
        fd.add_output(fd.ops.reshape(vector, [-1, 1]))
        fd.add_output(fd.ops.reshape(cube, [-1]))
        fd.add_output(fd.ops.reshape(x, [x.size(0), -1, 12, 64]))
    column, flat, heads = (result.tensor for result in fusion_of(fd).results)
    (split,) = column.domain.transforms
    assert isinstance(split, Split) and format_scalar(split.outer.extent) == "ceilDiv(i0, 1)"
    assert format_scalar(flat.shape[0]) == "i1 * i2 * i3"
    assert heads.logical[:2] == heads.root[:2] and len(heads.domain.transforms) == 1


@pytest.mark.parametrize("shape", [(5, 2), (-1, 5), (-2, -3), (2**62 + 1, 12), (0, 0)])
def test_a_run_time_shape_must_hold_the_elements(shape):
    x = counting(12)
    with pytest.raises(InputError, match=r"test_dsl_shapes\.py:\d+: reshape"):
        run(lambda ops, x, a, b: ops.reshape(x, [a, b]), x, *shape)


def test_produced_axes_stretch_when_they_turn_out_to_be_one():
    fd = define(lambda ops, x, y, a, b: x[:a] + y[:b], counting(4), counting(4), 1, 1)
    x, y = counting(4), counting(4) * 10
    for a, b in [(3, 3), (1, 3), (3, 1), (1, 1), (1, 0)]:
        assert_equal(fd.execute([x, y, a, b]), [x[:a] + y[:b]])
    with pytest.raises(InputError):
        fd.execute([x, y, 2, 3])


def test_an_input_axis_does_not_stretch():
    fd = define(lambda ops, x, y: x + y, counting(4), counting(4))
    with pytest.raises(InputError, match=r"test_dsl_shapes\.py"):
        fd.execute([counting(1), counting(4)])


def test_broadcasts_and_squeezes():
    def program(ops, x, n):
        wide = ops.broadcast_in_dim(x, [2, x.size(0), n, 3], [1, 3])
        column = ops.broadcast(x, [False, True, False])
        squeezed = ops.squeeze(wide, [0, 2], squeeze_expanded=True), ops.squeeze(column, [-2])
        return wide, ops.expand(x, [0, -1, 2]), *squeezed, ops.permute(wide, [3, 0, -2, 1])

    x = counting(4, 1)
    wide = np.broadcast_to(x[None, :, None], (2, 4, 5, 3))
    want = [wide, np.empty((0, 4, 2)), wide[0, :, 0], x, wide.transpose(3, 0, 2, 1)]
    assert_equal(run(program, x, 5), want)


def test_a_dynamic_axis_may_be_expanded_to_one_if_it_is_one():
    fd = define(lambda ops, x, y: ops.broadcast_in_dim(x, [1], [0]) + y, counting(2), counting(3))
    assert_equal(fd.execute([counting(1) + 5, counting(3)]), [[5, 6, 7]])
    with pytest.raises(InputError, match="broadcast_in_dim"):
        fd.execute([counting(3), counting(3)])


def test_pad():
    torch = pytest.importorskip("torch")
    x = counting(1, 3, 5)
    fd = define(lambda ops, x, a, b: ops.pad(x, [a, b, 0, -1, 1, a], 7.0), x, 0, 0)
    for a, b in [(0, 0), (2, 3), (-1, 2), (1, -5), (0, -4)]:
        want = torch.nn.functional.pad(torch.from_numpy(x), [a, b, 0, -1, 1, a], value=7.0)
        assert_equal(fd.execute([x, a, b]), [want])
    with pytest.raises(InputError, match="pad"):
        fd.execute([x, 0, -6])


def test_cat_stretches_nothing():
    a, b = counting(1, 2), counting(3, 3)
    fd = define(lambda ops, a, b: ops.cat([a, b], 1), a, b)
    assert_equal(fd.execute([a, b[:1]]), [np.hstack([a, b[:1]])])
    with pytest.raises(InputError, match="cat"):
        fd.execute([a, b])
    fd = define(lambda ops, b, n: ops.cat([b[:n], b], 1), b, 1)
    assert_equal(fd.execute([b, 3]), [np.hstack([b, b])])
    with pytest.raises(InputError, match="cat"):
        fd.execute([b, 1])


def test_cat_of_padded_pieces():
    def program(ops, a, b, n):
        return ops.cat([ops.pad(a, [0, b.size(0)]), ops.pad(b, [n, 0])], 0, manual_padding=True)

    a, b = counting(2), counting(3)
    fd = define(program, a, b, 2)
    assert_equal(interpret(fd, [a, b, 2]), [[0, 1, 0, 1, 2]])
    with pytest.raises(FuserError, match="not padded to its place"):
        interpret(fd, [a, b, 1])


@pytest.mark.parametrize("dtype", ["Bool", "Int8", "UInt32", "UInt64", "Int", "Float", "Double"])
def test_the_launcher_evaluates_every_op_that_a_size_may_use(dtype):
    dtype = DataType[dtype]
    with FusionDefinition() as fd:
        x, operands = fd.define_tensor([-1]), [fd.define_scalar(dtype), fd.define_scalar(dtype)]
        for name in sorted(SIZE_OPS | INTEGER_SIZE_OPS):
            arguments = [operands[0] > operands[1], *operands][-OPS[name].arity :]
            # An op is refused if it is internal, or not defined for the dtype.
            with contextlib.suppress(DefinitionError):
                if OPS[name].public:
                    size = fd.ops.cast(getattr(fd.ops, name)(*arguments), DataType.Int)
                    fd.add_output(x[size:])
    pairs = {"b": [(True, True), (False, True)], "f": [(7.5, 2.0), (0.1, 2.5)]}
    pairs["u"] = [(7, 2), (3, 9), (100, 3)]
    pairs["i"] = [*pairs["u"], (-7, 2)]
    for pair in pairs[dtype.numpy.kind]:
        inputs = [counting(50), *pair]
        got = fd.execute(inputs)
        assert len(got) > 15
        assert_equal(got, interpret(fd, inputs))
