import numpy as np

from fuser import FusionDefinition

with FusionDefinition() as fd:
    x = fd.define_tensor([-1])
    fd.add_output(x * fd.define_scalar() + 1)

for size, scale in ((20, 2.5), (3, -1.0)):
    fd.execute([np.arange(size, dtype=np.float32), scale])
