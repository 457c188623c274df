"""Times each step of a graph that a tool watches.

The program's own calls will not do: the first is cold, and the tool slows each launch. So a call is
rehearsed, in ways that the program cannot notice, by a wrapper that reads the clock between steps.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import _disable_current_modes

from fuser.executable import Executable
from fuser.frontends.torch_backend import fakes
from fuser.frontends.torch_backend.partition import Step
from fuser.frontends.torch_backend.report import GraphReport, line_of, name_of
from fuser.frontends.torch_backend.support import Support, mutates
from fuser.frontends.torch_backend.translation import FusedPart
from fuser.frontends.torch_backend.watching import WatchedGraph, WatchedStep, observers
from fuser.frontends.torch_backend.wrapper import write_wrapper
from fuser.graphs import postorder
from fuser.runtime.process.interruptions import ignoring

Run = Callable[[list[Any]], Any]

_MOST_REHEARSALS = 30
_SECONDS = 0.2


def watched(
    run: Run,
    report: GraphReport,
    module: GraphModule,
    support: Support,
    steps: Sequence[Step],
    executables: Mapping[FusedPart, Executable],
) -> Run:
    shown = [step for step in steps if isinstance(step, FusedPart) or step in support.reasons]
    described = _describe(shown, support, executables)
    graph = WatchedGraph(report.kind, report.summary, described, list(report.notes))
    for observer in observers:
        observer(graph)
    nodes = [
        node
        for part in module.modules()
        if isinstance(part, GraphModule)
        for node in part.graph.nodes
    ]
    if effect := next(filter(_reaches_outside, nodes), None):
        graph.notes.append(f"It is not timed, since {name_of(effect)} cannot be run twice.")
    devices = {tensor.device for node in nodes for tensor in fakes.tensors_of(fakes.fake(node))}
    gpus = [device for device in devices if device.type == "cuda"]
    readings: list[float] = []

    def tick() -> None:
        for gpu in gpus:
            torch.cuda.synchronize(gpu)
        readings.append(time.perf_counter())

    guarded = report.kind != "backward"
    rehearsal = write_wrapper(module, support, steps, executables, guarded, tick).function
    writes, timed_size = any(map(mutates, nodes)), -1

    def rehearse(inputs: list[Any]) -> list[float]:
        readings.clear()
        deadline, count = time.perf_counter() + _SECONDS, 0
        # The first only warms up.
        while count < 2 or (count < _MOST_REHEARSALS and time.perf_counter() < deadline):
            given = _copies(inputs) if writes else list(inputs)
            tick()
            rehearsal(given)
            count += 1
        times = np.diff(np.reshape(readings, (count, -1))[1:])
        return list(map(float, np.median(times, axis=0)))

    def counted(inputs: list[Any]) -> Any:
        nonlocal timed_size
        graph.calls += 1
        tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
        # Sizes that creep up, as in decoding, are not timed on each call.
        if (size := sum(tensor.numel() for tensor in tensors)) > 2 * timed_size and not effect:
            timed_size = size
            # The call itself is about to raise whatever is wrong with it.
            with ignoring(Exception), _disable_current_modes():
                with torch.random.fork_rng(gpus):
                    graph.seconds = rehearse(inputs)
                graph.arguments = tuple(map(_words, tensors))
        return run(inputs)

    return counted


def _reaches_outside(node: Node) -> bool:
    """Whether it has an effect, such as printing, or waits for other processes."""
    return node.op == "call_function" and any(
        word in str(node.target) for word in ("with_effects", "c10d", "_print")
    )


def _copies(inputs: list[Any]) -> list[Any]:
    """With the same strides, offsets and shared memory."""
    return copy.deepcopy([x.detach() if isinstance(x, torch.Tensor) else x for x in inputs])


def _words(tensor: torch.Tensor) -> str:
    sizes = ("?" if size is None else str(size) for size in map(fakes.hint, tensor.shape))
    return f"{str(tensor.dtype).removeprefix('torch.')}[{', '.join(sizes)}]"


def _describe(
    steps: Sequence[Step], support: Support, executables: Mapping[FusedPart, Executable]
) -> tuple[WatchedStep, ...]:
    makers: dict[Node, int] = {}

    def operands(read: Sequence[Node]) -> tuple[int, ...]:
        behind = postorder(read, lambda node: [] if node in makers else node.all_input_nodes)
        return tuple(dict.fromkeys(makers[node] for node in behind if node in makers))

    described = []
    for number, step in enumerate(steps):
        if isinstance(step, FusedPart):
            made, read, executable = [*step.outputs, *step.writes], step.inputs, executables[step]
            name, reason, where = executable.op_names, None, line_of(*reversed(step.nodes))
        else:
            made, read, executable = [step], step.all_input_nodes, None
            name, reason = name_of(support.parts.get(step, step)), support.reasons[step]
            where = line_of(step)
        results = tuple(map(_words, fakes.tensors_of([*map(fakes.fake, made)])))
        described.append(WatchedStep(name, executable, reason, operands(read), results, where))
        makers |= dict.fromkeys(made, number)
    return tuple(described)
