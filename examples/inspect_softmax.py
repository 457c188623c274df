"""Print everything that the compiler does to a softmax, for a CPU and then its CUDA source.

Pass a file name to get the same as a page.
"""

import sys

from fuser import FusionDefinition

with FusionDefinition() as fd:
    x = fd.define_tensor(shape=[-1, -1], contiguity=True)
    e = fd.ops.exp(x - fd.ops.max(x, dims=[1], keepdim=True))
    fd.add_output(e / fd.ops.sum(e, dims=[1], keepdim=True))

# A shape and a dtype are enough, and nothing runs.
inputs = [((512, 1024), "float32")]
report = fd.inspect(inputs)
print(report)
print(fd.inspect(inputs, target="cuda").kernels[0].excerpt)
if len(sys.argv) > 1:
    report.to_html(sys.argv[1])
