"""The exact map, each class and tie-break of the representative rule, and the substitution."""

import networkx as nx
import numpy as np
import pytest

from fuser import FusionDefinition
from fuser.analysis.exact_map import Reason, exact_map
from fuser.dtypes import DataType
from fuser.errors import InputError
from fuser.frontends.dsl.definition import executable_of
from fuser.ir import nodes
from fuser.ir.builder import Builder
from fuser.ir.domains import AxisKind
from fuser.ir.printer import format_scalar, format_tensor
from fuser.ir.reference import evaluate
from fuser.ir.scalars import apply
from fuser.passes.sizes import replace_sizes
from tests.passes.support import optimized, ramp, stages


def group_of_output(fd, inputs, dim=0, representative="simplest"):
    fusion = stages(fd, inputs)["concretize"]
    axis = fusion.results[0].tensor.logical[dim]
    groups = exact_map(fusion, representative).groups
    (group,) = [g for g in groups if any(member.axis is axis for member in g.members)]
    return group


def output_shape(fd, inputs, **options):
    fusion = stages(fd, inputs, **options)["replace_sizes"]
    return [format_scalar(extent) for extent in fusion.results[0].tensor.shape]


def test_a_constant_beats_an_input_with_a_smaller_name():
    with FusionDefinition() as fd:
        fd.add_output(fd.define_tensor([-1]) + fd.define_tensor([4]))
    group = group_of_output(fd, [ramp(4), ramp(4)])
    assert (group.rule, repr(group.representative.tensor)) == (Reason.CONSTANT, "T1")
    assert format_tensor(optimized(fd, [ramp(4), ramp(4)]).inputs[0]) == "T0[4]"


def test_of_equal_constants_the_smallest_name_wins():
    with FusionDefinition() as fd:
        x, y = fd.define_tensor([4]), fd.define_tensor([4])
        fd.add_output(y + x)
    assert repr(group_of_output(fd, [ramp(4), ramp(4)]).representative.tensor) == "T0"


def summed_iotas(*lengths):
    """The DSL folds `2 * 3` as it is written, so this builds the IR itself."""
    b = Builder()
    x = b.tensor_input(DataType.Int, [None])
    for length in lengths:
        iota = b.tensor(nodes.Iota(), DataType.Int, (), [b.axis(length, AxisKind.ITERATION)])
        x = b.pointwise("add", x, iota)
    b.output(x)
    return b.finish()


def test_an_expression_of_constants_counts_as_a_constant():
    fusion = summed_iotas(apply("mul", 2, 3))
    assert [group.rule for group in exact_map(fusion).groups] == [Reason.CONSTANT]
    assert format_tensor(replace_sizes(fusion).inputs[0]) == "T0[2 * 3]"


def test_the_simpler_constant_wins_and_no_constant_is_replaced():
    fusion = replace_sizes(summed_iotas(apply("mul", apply("add", 1, 1), 3), apply("mul", 2, 3)))
    assert [format_tensor(t) for t in fusion.tensors() if not t.operands] == [
        "T0[2 * 3]",
        "T1[(1 + 1) * 3]",
        "T3[2 * 3]",
    ]


def test_an_input_axis_beats_a_scalar_input_with_a_smaller_name():
    with FusionDefinition() as fd:
        counted = fd.ops.iota(fd.define_scalar(dtype=DataType.Int))
        fd.add_output(counted + fd.define_tensor([-1]))
    assert group_of_output(fd, [3, ramp(3)]).rule is Reason.INPUT
    fusion = stages(fd, [3, ramp(3)])["replace_sizes"]
    assert {format_scalar(t.shape[0]) for t in fusion.tensors()} == {"T1.size[0]"}
    assert format_scalar(fusion.inputs[0]) == "i0"


def test_of_input_axes_the_smallest_name_wins():
    with FusionDefinition() as fd:
        _, y, z = (fd.define_tensor([-1, -1]) for _ in range(3))
        fd.add_output(fd.ops.permute(z, [1, 0]) + y)
    assert output_shape(fd, [ramp(1, 1), ramp(2, 3), ramp(3, 2)]) == ["T1.size[0]", "T1.size[1]"]


def test_of_equally_simple_extents_the_smallest_name_wins():
    with FusionDefinition() as fd:
        m, n = fd.define_vector(2)
        first, second = fd.ops.iota(n + 1), fd.ops.iota(m + 2)
        fd.add_output(second + first)
    assert group_of_output(fd, [1, 2]).rule is Reason.SIMPLEST
    assert output_shape(fd, [1, 2]) == ["i1 + 1"]


def test_a_shared_definition_counts_once():
    with FusionDefinition() as fd:
        m, n = fd.define_vector(2)
        three_ops, shared = fd.ops.iota(m + 1 + 2 + 3), n + 1
        fd.add_output(three_ops + fd.ops.iota(shared * shared))
    assert output_shape(fd, [3, 2]) == ["(i1 + 1) * (i1 + 1)"]


def split_by_one():
    with FusionDefinition() as fd:
        n = fd.define_scalar(dtype=DataType.Int)
        column = fd.ops.reshape(fd.ops.iota(n), [-1, 1])
        fd.add_output(fd.ops.squeeze(column, [1]) + fd.ops.iota(n))
    return fd


def test_i0_beats_its_ceildiv_by_one():
    group = group_of_output(split_by_one(), [5])
    assert {format_scalar(m.axis.extent) for m in group.members} == {"i0", "ceilDiv(i0, 1)"}
    assert (group.rule, output_shape(split_by_one(), [5])) == (Reason.SIMPLEST, ["i0"])
    np.testing.assert_array_equal(split_by_one().execute([5])[0], np.arange(5) * 2)


def ceildiv_first():
    """`n` itself is the extent of no axis until after the split."""
    with FusionDefinition() as fd:
        m, n = fd.define_vector(2)
        column = fd.ops.reshape(fd.ops.iota(m), [-1, 1])
        fd.add_output(fd.ops.squeeze(column, [1]) + fd.ops.iota(n))
    return fd


def test_the_plain_extent_wins_though_the_ceildiv_has_the_smaller_name():
    group = group_of_output(ceildiv_first(), [5, 5])
    assert format_scalar(group.members[0].axis.extent) == "ceilDiv(i0, 1)"
    assert output_shape(ceildiv_first(), [5, 5]) == ["i1"]
    assert output_shape(ceildiv_first(), [5, 5], representative="name") == ["ceilDiv(i0, 1)"]


def test_names_alone_never_define_an_extent_by_itself():
    b = Builder()
    n = b.scalar_input(DataType.Int)
    b.output(b.pointwise("add", b.iota(apply("maximum", n, 2)), b.iota(n)))
    result = replace_sizes(b.finish(), "name").results[0].tensor
    assert format_tensor(result.producers[0]) == "T0[?i0]"


def flattened_sum():
    with FusionDefinition() as fd:
        x, y = fd.define_tensor([-1, -1, -1], True), fd.define_tensor([-1, -1], True)
        fd.add_output(fd.ops.reshape(x, [-1]) + fd.ops.reshape(y, [-1]))
    return fd, [ramp(2, 3, 4), ramp(6, 4)]


def test_flattened_tensors_take_the_shorter_product():
    fd, inputs = flattened_sum()
    assert output_shape(fd, inputs) == ["T1.size[0] * T1.size[1]"]
    assert output_shape(fd, inputs, representative="name") == [
        "T0.size[0] * T0.size[1] * T0.size[2]"
    ]
    assert group_of_output(fd, inputs, representative="name").rule is Reason.NAME
    np.testing.assert_array_equal(fd.execute(inputs)[0], ramp(24) * 2)


def sizes_passed(fd):
    """The (argument, axis) of each size that the one kernel receives."""
    plan = executable_of(fd).variants[0].plan
    (launch,) = plan.steps
    passed = [plan.program[number] for kind, number in launch.operands if kind == "register"]
    return {instruction.operands for instruction in passed if instruction.op == "size"}


def test_the_kernel_for_flattened_tensors_loops_to_the_shorter_product():
    fd, inputs = flattened_sum()
    fd.execute(inputs)
    assert sizes_passed(fd) == {(1, 0), (1, 1)}


def test_a_sum_of_matrices_takes_two_sizes_and_not_four():
    with FusionDefinition() as fd:
        fd.add_output(fd.define_tensor([-1, -1]) + fd.define_tensor([-1, -1]))
    inputs = [ramp(2, 3), ramp(2, 3)]
    assert format_tensor(optimized(fd, inputs).inputs[1]) == "T1[T0.size[0], T0.size[1]]"
    fd.execute(inputs)
    assert sizes_passed(fd) == {(0, 0), (0, 1)}


def test_a_broadcast_axis_joins_no_other_kind():
    with FusionDefinition() as fd:
        fd.add_output(fd.define_tensor([1]) + fd.define_tensor([-1]))
    members = group_of_output(fd, [ramp(1), ramp(3)]).members
    assert [repr(member.tensor) for member in members] == ["T1", "T2"]


def test_edges_name_the_op_and_the_line():
    with FusionDefinition() as fd:
        x, y = fd.ops.exp(fd.define_tensor([-1])), fd.define_tensor([-1])
        fd.add_output(x * y)
    fusion = stages(fd, [ramp(2), ramp(2)])["concretize"]
    graph = exact_map(fusion).graph
    path = nx.shortest_path(graph, *(tensor.logical[0] for tensor in fusion.inputs))
    edges = [graph.edges[pair] for pair in nx.utils.pairwise(path)]
    first = fusion.inputs[0].where.line
    assert [(edge["op"], edge["where"].line - first) for edge in edges] == [
        ("exp", 0),
        ("mul", 1),
        ("mul", 1),
    ]


def test_a_transpose_maps_the_two_axes_of_one_tensor():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        fd.add_output(x + fd.ops.permute(x, [1, 0]))
    assert output_shape(fd, [ramp(3, 3)]) == ["T0.size[0]", "T0.size[0]"]
    with pytest.raises(InputError, match=r"axis 0 of argument 0 has size 2.*axis 1 .* has size 3"):
        evaluate(optimized(fd, [ramp(3, 3)]), [ramp(2, 3)])


def test_groups_that_share_an_extent_unite():
    with FusionDefinition() as fd:
        x, y = fd.define_tensor([-1]), fd.define_tensor([-1])
        fd.add_output(y)
        fd.add_output(fd.ops.iota(y.size(0)) + x)
    assert output_shape(fd, [ramp(3), ramp(3)]) == ["T0.size[0]"]


def test_equal_transforms_of_mapped_axes_are_mapped():
    with FusionDefinition() as fd:
        x, y, flat = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1]), fd.define_tensor([-1])
        fd.add_output(fd.ops.reshape(y, [-1]))
        fd.add_output(x + y)
        fd.add_output(fd.ops.reshape(x, [-1]) + flat)
    assert output_shape(fd, [ramp(2, 3), ramp(2, 3), ramp(6)]) == ["T2.size[0]"]


def test_equal_products_do_not_make_their_factors_equal():
    with FusionDefinition() as fd:
        x, y = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1])
        fd.add_output(fd.ops.sum(y, [1]))
        fd.add_output(fd.ops.reshape(x, [-1]) + fd.ops.reshape(y, [-1]))
        fd.add_output(fd.ops.sum(x, [0]) + fd.ops.sum(y, [0]))
    fusion = optimized(fd, [ramp(2, 3), ramp(2, 3)])
    assert evaluate(fusion, [ramp(2, 0), ramp(5, 0)])[0].shape == (5,)


def test_a_size_used_as_a_number_is_replaced_too():
    with FusionDefinition() as fd:
        x, y = fd.define_tensor([-1]), fd.define_tensor([-1])
        fd.add_output((x + y) * y.size(0))
    factor = optimized(fd, [ramp(2), ramp(2)]).results[0].tensor.operands[1]
    assert format_scalar(factor) == "float32(T0.size[0])"
