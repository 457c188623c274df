"""format_1.zip was saved from this script, named model.py."""

import numpy as np

from fuser import DataType, FusionDefinition

with FusionDefinition() as scale:
    x = scale.define_tensor([-1, -1], True)
    scale.add_output(x * scale.define_scalar(dtype=DataType.Double))

scale.execute([np.random.default_rng().random((4, 5), np.float32), 2.5])
