"""The calls that diff-bench makes up, and the sweep that it makes them for."""

import numpy as np
import pytest

from fuser import FusionDefinition
from fuser.executable import describe
from fuser.frontends.dsl.definition import executable_of, fusion_of
from fuser.ir.printer import op_name
from fuser.ops.table import OPS
from fuser.targets import Cpu, Gpu
from fuser.tools.diffbench.resampling import Resampler
from fuser.tools.diffbench.results import Noise, compare_outputs
from fuser.tools.diffbench.sizes import choose_sizes
from fuser.tools.diffbench.values import ValueFolder
from fuser.tools.workloads import CORE, SWEEP


def test_the_sweep_has_every_op():
    fusions = (fusion_of(check.call()[0]) for check in SWEEP.values())
    used = {op_name(tensor) for fusion in fusions for tensor in fusion.tensors()}
    assert {op.name for op in OPS.values() if op.public} - used == {"segment_set"}


@pytest.mark.parametrize("target", [Cpu("avx2"), Gpu()], ids=["c", "cuda"])
def test_every_routine_and_every_tail_is_reached(target):
    softmax = CORE["softmax"]
    arguments = describe(softmax.make_inputs(softmax.medium))
    calls, unreached = choose_sizes(fusion_of(softmax.define()), arguments, target)
    assert not unreached
    assert {x.shape[1] % 4 for (x,), _ in calls if x.shape[1] > 200} == {0, 1, 2, 3}


def test_a_routine_that_no_call_reaches_is_named():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        fd.add_output(fd.ops.sum(x, [1]))
        fd.add_output(fd.ops.slice(x, [0, 0], [1, 1000], manual_normalization=True))
    arguments = describe([np.ones((4, 1024), np.float32)])
    assert "short_rows of kernel 0" in choose_sizes(fusion_of(fd), arguments, Cpu("avx2")).unreached


@pytest.mark.parametrize("name", ["sweep/lookups", "sweep/strides"])
def test_made_up_calls_keep_the_layout_and_stay_in_range(name, tmp_path):
    (fd, inputs), store = SWEEP[name].call(), ValueFolder(tmp_path)
    fd.execute(inputs)
    resampler = Resampler([*map(store.save, inputs, describe(inputs))], store, has_indices=True)
    calls = choose_sizes(fusion_of(fd), describe(inputs), Cpu("avx2")).calls
    small = [(given, kind) for given, kind in calls if np.prod(given[0].shape) < 10_000]
    assert len(small) > 15
    for given, kind in small:
        fd.execute([*map(store.load, resampler.make(given, kind))])
    assert len(executable_of(fd).variants) == 1


@pytest.mark.parametrize(
    ("head", "nudged", "verdict"),
    [(3e-6, 2e-6, "within tolerance"), (3e-6, 1e-6, "different"), (0.5, 9.0, "different")],
)
def test_a_sum_that_cancels_may_move_only_as_rounding_would(head, nudged, verdict, tmp_path):
    store = ValueFolder(tmp_path)

    def saved(value):
        array = np.float32([value])
        return [store.save(array, *describe([array]))]

    noise = Noise(saved(1e-6), [saved(nudged)], saved(20))
    assert compare_outputs(saved(1e-6), saved(head), store, None, noise).verdict == verdict
