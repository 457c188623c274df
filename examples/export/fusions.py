"""Two fusions for main.c. In this folder:

python -m fuser export fusions.py bundle
cmake -S . -B build && cmake --build build
build/main
python fusions.py  # prints the same hashes
"""

import numpy as np

from fuser import FusionDefinition

with FusionDefinition() as softmax:
    x = softmax.define_tensor(shape=[-1, -1])
    e = softmax.ops.exp(x - softmax.ops.max(x, dims=[1], keepdim=True))
    softmax.add_output(e / softmax.ops.sum(e, dims=[1], keepdim=True))

with FusionDefinition() as center:
    x = center.define_tensor(shape=[-1, -1], contiguity=True)
    scale = center.define_scalar()
    center.add_output((x - center.ops.sum(x, dims=[0], keepdim=True) / x.size(0)) * scale)


def make_input(rows=300, columns=1001):
    """The same numbers as main.c makes."""
    return ((np.arange(rows * columns) * 37 % 1009 - 500) / 64).astype("f").reshape(rows, columns)


def fingerprint(array):
    words = array.reshape(-1).view(np.uint32).astype(np.uint64)
    return f"{np.sum(words * (2 * np.arange(words.size, dtype=np.uint64) + 1)):016x}"


if __name__ == "__main__":
    print("softmax", fingerprint(*softmax.execute([make_input()])))
    print("center", fingerprint(*center.execute([make_input(), 0.1])))
