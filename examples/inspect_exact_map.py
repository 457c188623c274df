"""Ask which extent speaks for a group of axes, and why.

Splitting an axis of size i0 by 1 leaves one of size ceilDiv(i0, 1). Adding it to an iota of length
i0 ties the two together, and the compiler keeps the simpler.
"""

from fuser import DataType, FusionDefinition

with FusionDefinition() as fd:
    n = fd.define_scalar(dtype=DataType.Int)
    ones = fd.ops.full([n], 1, DataType.Int)
    column = fd.ops.reshape(ones, [-1, 1])
    counted = fd.ops.reshape(fd.ops.iota(n, dtype=DataType.Int), [n, 1])
    fd.add_output(column + counted)

report = fd.inspect([8])
print(report.stages[1].ir)
for group in report.exact_map.groups:
    chosen, *others = group.extents
    if others:
        print(f"{chosen} is chosen over {' and '.join(others)}: {group.reason} ({group.rule}).")
