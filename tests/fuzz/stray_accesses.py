"""For `--sanitize --replay`: prints what comes of an access just outside each kind of memory."""

from fuser import DataType
from tests.fuzz.planted import BUGS
from tests.fuzz.programs import Array, Line, Program
from tests.fuzz.sanitizers import SanitizingBuilder
from tests.fuzz.trials import outcomes

SOFTMAX = "fd.ops.exp(x) / fd.ops.sum(fd.ops.exp(x), [1], True)"
CASES = {
    "input": ("long_load", "x + 1.0", Array("float32", (1, 13))),
    "narrow input": ("long_load", "x + 1.0", Array("float16", (1, 13))),
    "view": ("long_load", "x + 1.0", Array("float32", (1, 13), {"steps": [2, 1]})),
    "result": ("long_store", "x + 1.0", Array("float32", (1, 13))),
    "large result": ("long_store", "x + 1.0", Array("float32", (1, 600_001))),
    "temporary": ("long_store", "fd.ops.sum(fd.ops.segment_set(x + x))", Array("float32", (1, 13))),
    # The last vector of this row ends where its padding does.
    "scratch": ("short_scratch", SOFTMAX, Array("float32", (2, 249))),
}

for name, (bug, source, array) in CASES.items():
    tensor = f"fd.define_tensor([-1, -1], True, {DataType(array.dtype)!r})"
    program = Program((Line("x", tensor, (array,)), Line(None, f"fd.add_output({source})")), (0,))
    with BUGS[bug]:
        print(f"{name}: {outcomes([program], SanitizingBuilder)[0]}", flush=True)
