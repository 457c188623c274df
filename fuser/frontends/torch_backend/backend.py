"""The function that Dynamo calls with each graph."""

from __future__ import annotations

import collections
import functools
import math
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule

from fuser.errors import DefinitionError
from fuser.executable import Executable
from fuser.frontends.torch_backend import watching
from fuser.frontends.torch_backend.clocking import watched
from fuser.frontends.torch_backend.decompositions import decompositions
from fuser.frontends.torch_backend.dropout import split_dropouts
from fuser.frontends.torch_backend.fakes import fake, hint, tensors_of
from fuser.frontends.torch_backend.gpus import Replays, obstacle
from fuser.frontends.torch_backend.partition import partition
from fuser.frontends.torch_backend.products import choose_products
from fuser.frontends.torch_backend.report import GraphReport, make_report
from fuser.frontends.torch_backend.support import Obstacle, find_support
from fuser.frontends.torch_backend.tidying import tidy
from fuser.frontends.torch_backend.translation import FusedPart, signature, translate
from fuser.frontends.torch_backend.workspace import free_arenas_with
from fuser.frontends.torch_backend.wrapper import write_wrapper
from fuser.runtime.process.container import usable_cpus
from fuser.tuning.tuner import Tuner

Listener = Callable[[GraphReport], object]

# What a graph's fusions may spend on tuning, unless the setting `tune_seconds` says otherwise.
_TUNE_SECONDS = 60.0


def compile_module(
    module: GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Our one option, `report`, is a function to call with each graph's `GraphReport`."""
    others = dict(options or {})
    listener = others.pop("report", None)
    if not (listener is None or callable(listener)):
        raise DefinitionError(
            f'The option "report" takes a function such as print, not {listener!r}.'
        )
    tune = bool(others.pop("max_autotune", others.pop("max-autotune", False)))
    for name in others:
        _ignore_option(name)
    of_mode = _options_of(mode)
    replays = Replays() if of_mode.get("triton.cudagraphs") else None
    tune = tune or bool(of_mode.get("max_autotune"))
    free_arenas_with(example_inputs)

    def compiler(kind: str) -> Callable[..., Any]:
        return functools.partial(
            compile_graph, kind, listener, obstacle=obstacle, replays=replays, tune=tune
        )

    return aot_autograd(
        inference_compiler=compiler("inference"),
        fw_compiler=compiler("forward"),
        bw_compiler=compiler("backward"),
        decompositions=decompositions(),
        # A backward pass recomputes cheap values inside its fusions, so fewer are saved.
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )(module, example_inputs)


def _options_of(mode: str | None) -> Mapping[str, Any]:
    """The modes are Inductor's. CUDA graphs and tuning are all in them that applies to fuser."""
    if mode is None:
        return {}
    from torch._inductor import list_mode_options

    if mode not in (modes := list_mode_options()):
        raise DefinitionError(
            f'The fuser back end has no mode "{mode}". Choose from {", ".join(modes)}.'
        )
    return dict(modes[mode])


@functools.cache
def _ignore_option(name: str) -> None:
    from torch._inductor import list_options

    if name.replace("-", "_") not in list_options():
        raise DefinitionError(
            f'The fuser back end has no option "{name}", and neither has Inductor. '
            'Its own is "report".'
        )
    warnings.warn(f'The fuser back end ignores Inductor\'s option "{name}".', stacklevel=1)


def compile_graph(
    kind: str,
    listener: Listener | None,
    module: GraphModule,
    _: Sequence[Any],
    obstacle: Obstacle | None = None,
    replays: Replays | None = None,
    tune: bool = False,
) -> Callable[[list[Any]], Any]:
    split_dropouts(module.graph)
    support = find_support(module.graph, obstacle)
    tidy(module.graph, support)
    choose_products(module.graph, support)
    steps = partition(module.graph, support)
    executables = _compile_regions([step for step in steps if isinstance(step, FusedPart)], tune)
    # Dynamo guards what a forward graph takes. Saved tensors are as their ops left them.
    run, source = write_wrapper(module, support, steps, executables, kind != "backward")
    if replays:
        run = replays.around(run, kind, module, support.notes)
    report = make_report(kind, support, steps, len(set(executables.values())), source)
    if listener:
        listener(report)
    if watching.observers:
        run = watched(run, report, module, support, steps, executables)
    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _compile_regions(regions: Sequence[FusedPart], tune: bool) -> dict[FusedPart, Executable]:
    """Equal regions share an executable. The C compiler runs for several at once."""
    shared: dict[Hashable, Executable] = {}
    executables, pending = {}, []
    with ThreadPoolExecutor(usable_cpus() + 1, "fuser-compile") as pool:
        for region in regions:
            key = region.device, signature(region)
            if key not in shared:
                shared[key] = Executable(translate(region), is_watched=False)
                # A GPU's kernels are compiled at their first launch, and a search needs data.
                if region.device.type == "cpu" and not tune:
                    examples = [_example(fake(node)) for node in region.inputs]
                    pending.append(pool.submit(_prepare, shared[key], examples))
            executables[region] = shared[key]
        for future in pending:
            future.result()
    if tune:
        _share_budget(executables)
    return executables


def _share_budget(executables: Mapping[FusedPart, Executable]) -> None:
    """Each is tuned at its first call, before the others' times are known. So bytes stand in."""
    weights = collections.Counter[Executable]()
    for region, executable in executables.items():
        tensors = tensors_of([fake(node) for node in (*region.inputs, *region.outputs)])
        weights[executable] += 1 + sum(
            math.prod(hint(size) or 1 for size in each.shape) * each.element_size()
            for each in tensors
        )
    for executable, weight in weights.items():
        executable.tuner = Tuner(weight / weights.total(), _TUNE_SECONDS)


def _example(value: Any) -> Callable[[], Any]:
    """Makes an argument like the traced call's. A tensor's memory is never touched."""
    if not isinstance(value, torch.Tensor):
        return functools.partial(hint, value)
    shape, strides = [*map(hint, value.shape)], [*map(hint, value.stride())]
    return functools.partial(torch.empty_strided, shape, strides, dtype=value.dtype, device="cpu")


def _prepare(executable: Executable, examples: Sequence[Callable[[], Any]]) -> None:
    # Fake mode belongs to the tracing thread, so tensors made on this one are real.
    executable.prepare([make() for make in examples])
