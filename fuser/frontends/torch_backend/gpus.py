"""Whether fusions can run on a GPU, and CUDA graphs around the graphs that do."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fuser.errors import ToolchainError
from fuser.frontends.torch_backend.fakes import fake, tensors_of

Run = Callable[[list[Any]], Any]


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """Why no fusion can run on a device. It warns the first time that it is asked."""
    if device.type != "cuda":
        return None
    if torch.version.hip:
        reason = "This PyTorch is built for ROCm, and fuser compiles only for NVIDIA's GPUs."
    else:
        from fuser.runtime.cuda import device as devices

        try:
            devices.device(device.index or 0)
            return None
        except ToolchainError as error:
            reason = str(error)
    warnings.warn(f"fuser leaves the ops on {device} to PyTorch. {reason}", stacklevel=1)
    return f"fuser cannot use {device}. {reason}"


class Replays:
    """Hands a forward graph, and then its backward, to PyTorch's CUDA graph trees."""

    def __init__(self) -> None:
        # The GPU of the forward graph, if that is replayed.
        self._index: int | None = None

    def around(self, run: Run, kind: str, module: GraphModule, notes: list[str]) -> Run:
        devices = {t.device for node in module.graph.nodes for t in tensors_of(fake(node))}
        if all(device.type != "cuda" for device in devices):
            return run
        if not (reason := self._hindrance(kind, module, devices)):
            self._index = devices.pop().index or 0
            return _replayed(run, kind, module, self._index)

        from torch._inductor.cudagraph_utils import log_cudagraph_skip_and_bump_counter

        log_cudagraph_skip_and_bump_counter(f"skipping cudagraphs: {reason}")
        notes.append(f"It is not replayed as a CUDA graph: {reason}.")
        return run if self._index is None else functools.partial(_backward, run, self._index)

    def _hindrance(self, kind: str, module: GraphModule, devices: set[torch.device]) -> str | None:
        from torch._inductor.utils import get_first_incompatible_cudagraph_node

        if kind == "backward" and self._index is None:
            return "its forward graph is not"
        if len(devices) > 1:
            return f"it has tensors on {' and '.join(sorted(map(str, devices)))}"
        ours = (n for n in module.graph.nodes if str(n.target).startswith("fuser.run_random"))
        node = next(ours, None) or get_first_incompatible_cudagraph_node(module)
        return f"{node.target} cannot be captured" if node else None


def _replayed(run: Run, kind: str, module: GraphModule, index: int) -> Run:
    from torch._dynamo.backends.cudagraphs import find_input_mutations, get_stack_traces
    from torch._inductor import compile_fx, cudagraph_utils, utils

    # These inputs are read where they lie. The others are copied into the graph's own memory.
    fixed: Sequence[int] = (
        range(utils.count_tangents(module)) if kind == "backward" else _held_inputs()
    )
    constants = [getattr(module, n.target, None) for n in module.graph.find_nodes(op="get_attr")]
    return compile_fx.cudagraphify(
        run,
        list(fixed),
        device_index=index,
        stack_traces=get_stack_traces(module),
        is_backward=kind == "backward",
        is_inference=kind == "inference",
        constants=tuple(tensors_of(constants)),
        placeholders=tuple(cudagraph_utils.get_placeholder_info(module.graph)),
        mutated_input_idxs=tuple(sorted(find_input_mutations(module.graph))),
    )


def _backward(run: Run, index: int, inputs: list[Any]) -> Any:
    """The trees keep a replayed forward's memory until they hear that its backward has begun."""
    from torch._inductor.cudagraph_trees import get_manager

    if manager := get_manager(index, create_if_none_exists=False):
        manager.set_to_running_backward()
    return run(inputs)


def _held_inputs() -> list[int]:
    """The positions of the inputs that a module holds, in the forward graph being compiled."""
    context = torch._guards.TracingContext.try_get()
    return list(context.fw_metadata.static_input_indices) if context and context.fw_metadata else []
