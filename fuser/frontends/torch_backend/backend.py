"""The function that Dynamo calls with each graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule

from fuser.errors import DefinitionError
from fuser.executable import Executable
from fuser.frontends.torch_backend.decompositions import decompositions
from fuser.frontends.torch_backend.fakes import fake, hint
from fuser.frontends.torch_backend.partition import partition
from fuser.frontends.torch_backend.products import choose_products
from fuser.frontends.torch_backend.report import GraphReport, make_report
from fuser.frontends.torch_backend.support import find_support
from fuser.frontends.torch_backend.tidying import tidy
from fuser.frontends.torch_backend.translation import Region, signature, translate
from fuser.frontends.torch_backend.wrapper import write_wrapper
from fuser.runtime.container import usable_cpus

Listener = Callable[[GraphReport], object]


def compile_module(
    module: GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """The one option, `report`, is a function to call with each graph's `GraphReport`."""
    if mode is not None:
        raise DefinitionError(f'The fuser back end has no mode "{mode}". Leave `mode` out.')
    others = dict(options or {})
    listener = others.pop("report", None)
    if others or not (listener is None or callable(listener)):
        raise DefinitionError(
            'The fuser back end has one option, "report", which takes a function such as print. '
            f"It was given {options}."
        )
    compiler = aot_autograd(
        inference_compiler=functools.partial(compile_graph, "inference", listener),
        fw_compiler=functools.partial(compile_graph, "forward", listener),
        bw_compiler=functools.partial(compile_graph, "backward", listener),
        decompositions=decompositions(),
        # A backward pass recomputes cheap values inside its fusions, so fewer are saved.
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )
    return compiler(module, example_inputs)


def compile_graph(
    kind: str, listener: Listener | None, module: GraphModule, _: Sequence[Any]
) -> Callable[[list[Any]], Any]:
    support = find_support(module.graph)
    tidy(module.graph, support)
    choose_products(module.graph, support)
    steps = partition(module.graph, support)
    executables = _compile_regions([step for step in steps if isinstance(step, Region)])
    # Dynamo guards what a forward graph takes. Saved tensors are as their ops left them.
    run, source = write_wrapper(module, support, steps, executables, kind != "backward")
    if listener:
        listener(make_report(kind, support, steps, len(set(executables.values())), source))
    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _compile_regions(regions: Sequence[Region]) -> dict[Region, Executable]:
    """Equal regions share an executable. The C compiler runs for several at once."""
    shared: dict[Hashable, Executable] = {}
    executables, pending = {}, []
    with ThreadPoolExecutor(usable_cpus() + 1, "fuser-compile") as pool:
        for region in regions:
            key = region.device, signature(region)
            if key not in shared:
                shared[key] = Executable(translate(region))
                # A GPU's kernels are compiled when they are first launched.
                if region.device.type == "cpu":
                    examples = [_example(fake(node)) for node in region.inputs]
                    pending.append(pool.submit(_prepare, shared[key], examples))
            executables[region] = shared[key]
        for future in pending:
            future.result()
    return executables


def _example(value: Any) -> Callable[[], Any]:
    """Makes an argument like the traced call's. A tensor's memory is never touched."""
    if not isinstance(value, torch.Tensor):
        return functools.partial(hint, value)
    shape, strides = [*map(hint, value.shape)], [*map(hint, value.stride())]
    return functools.partial(torch.empty_strided, shape, strides, dtype=value.dtype, device="cpu")


def _prepare(executable: Executable, examples: Sequence[Callable[[], Any]]) -> None:
    # Fake mode belongs to the tracing thread, so tensors made on this one are real.
    executable.prepare([make() for make in examples])
