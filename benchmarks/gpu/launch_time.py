"""fuser's own host time in a warm GPU call, on the mock driver. It needs no GPU.

The driver launches nothing. torch's tensors lie in host memory, and its allocator is timed apart.
"""

import functools
import timeit

import torch

from fuser.frontends.dsl.definition import executable_of
from fuser.tools.workloads import WORKLOADS
from tests.cuda.emulation import Torch, emulated_place


class QuickTorch(Torch):
    def functions(self, number):
        # Builtins, as the functions of torch for CUDA are.
        return torch._C._dynamo.guards._empty_strided_cpu, self.view, int, int


def microseconds(call):
    call()
    return min(timeit.repeat(call, number=2000, repeat=25)) / 2000 * 1e6


def main():
    place = emulated_place(QuickTorch)
    print("| Workload | Call, µs | torch's allocations, µs | fuser's own, µs |\n|---|--:|--:|--:|")
    for name in ("add_alpha", "softmax", "layer_norm", "column_sum", "layer_norm_backward"):
        workload, driver = WORKLOADS[name], place.device.driver
        inputs = [torch.from_numpy(x) for x in workload.make_inputs(workload.medium)]
        executable = executable_of(workload.define())
        driver.idle.value, driver.has_memory = 0, True
        executable._add_variant(tuple(inputs), place)
        driver.idle.value = 1
        call = functools.partial(executable.launcher.run_in, place, inputs)
        layouts = [(tuple(y.shape), y.stride(), y.dtype) for y in call()]
        theirs = sum(microseconds(functools.partial(place.empty, *each)) for each in layouts)
        whole = microseconds(call)
        print(f"| {name} | {whole:.2f} | {theirs:.2f} | {whole - theirs:.2f} |")


if __name__ == "__main__":
    main()
