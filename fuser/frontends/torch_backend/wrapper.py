"""Writes the Python function that runs a graph: one line for each launch and each PyTorch op."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from fuser.errors import InputError
from fuser.executable import Executable
from fuser.frontends.torch_backend import fakes
from fuser.frontends.torch_backend.fakes import expression, fake, layout
from fuser.frontends.torch_backend.partition import Step
from fuser.frontends.torch_backend.rules import Kind
from fuser.frontends.torch_backend.support import Support, is_attention, is_product
from fuser.frontends.torch_backend.translation import FusedPart
from fuser.frontends.torch_backend.workspace import is_static, plan_workspace
from fuser.graphs import postorder
from fuser.runtime._native import Launcher

aten = torch.ops.aten
Launch = Callable[..., list[Any]]

# Their own bindings are quicker to call than `torch.ops`.
_BINDINGS: dict[Any, Callable[..., Any]] = {
    aten.mm.default: torch.mm,
    aten.addmm.default: torch.addmm,
    aten.bmm.default: torch.bmm,
    aten._scaled_dot_product_flash_attention_for_cpu.default: (
        torch._scaled_dot_product_flash_attention_for_cpu
    ),
}
_assert_layout = torch._C._dynamo.guards.assert_size_stride
# (base, sizes, strides, further offset) gives a tensor on the base's memory, with no dispatch.
_reinterpret = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]


class BadIndexError(InputError, IndexError):
    """Eager raises `IndexError` from some lookups and `RuntimeError` from others. This is both."""


class Wrapper(NamedTuple):
    # It takes a list of the graph's inputs and empties it, so that each can be freed early.
    function: Callable[[list[Any]], Any]
    source: str


class _Line(NamedTuple):
    text: str
    # The variables that it reads or assigns.
    variables: list[str]


def write_wrapper(
    module: GraphModule,
    support: Support,
    steps: Sequence[Step],
    executables: Mapping[FusedPart, Executable],
    guarded_inputs: bool,
    tick: Callable[[], None] | None = None,
) -> Wrapper:
    """`guarded_inputs` says that each call's inputs have the strides of the fake ones.

    `tick` is called after each fusion and each op that stayed. Tools do not see those launches.
    """

    def write(keeps: bool) -> Wrapper:
        writer = _Writer(module, support, steps, guarded_inputs, keeps)
        for step in steps:
            if isinstance(step, FusedPart):
                executable = executables[step]
                writer.launch(step, executable, executable.launcher if tick else executable.launch)
            elif step.op == "call_function":
                writer.call(step)
            if tick and (isinstance(step, FusedPart) or step in support.reasons):
                writer.notify(tick)
        source = writer.finish(lambda: write(keeps=False))
        exec(compile(source, "<fuser graph>", "exec"), writer.namespace)
        return Wrapper(writer.namespace.pop("run"), source)

    return write(keeps=True)


class _Writer:
    def __init__(
        self,
        module: GraphModule,
        support: Support,
        steps: Sequence[Step],
        guarded_inputs: bool,
        keeps: bool,
    ) -> None:
        self.namespace: dict[str, Any] = {}
        self._support, self._graph = support, module.graph
        self._globals: dict[int, str] = {}
        self._fillers: dict[Executable, Launch] = {}
        self._names: dict[Node, str] = {}
        self._symbols: dict[Any, str] = {}
        self._lines: list[_Line] = []
        self._used: list[str] = []
        # Variables with no `del`.
        self._lasting: set[str] = set()
        self._workspace, self._homes = plan_workspace(steps if keeps else [], support)
        # Nodes whose strides are certain to be those of their fake tensors.
        self._exact: set[Node] = set()
        # A view that leaves the graph has to be a real one, which shares its base's version.
        self._returned = set(postorder(self._graph.output_node().all_input_nodes, self._tracked))

        inputs = [node for node in self._graph.nodes if node.op == "placeholder"]
        self._first = [f"[{', '.join(map(self._define, inputs))}] = inputs", "inputs.clear()"]
        self._used.clear()
        for node in inputs:
            if isinstance(fake(node), torch.SymInt):
                self._symbols[expression(fake(node))] = self._names[node]
        for node in self._graph.find_nodes(op="get_attr"):
            self._names[node] = self._global(operator.attrgetter(node.target)(module), "constant")
        if guarded_inputs:
            self._exact.update(inputs)

    def launch(self, region: FusedPart, executable: Executable, function: Launch) -> None:
        arguments = self._text(region.inputs)
        if any(node in self._homes for node in region.outputs):
            function = self._fillers.setdefault(executable, _filler(function))
            targets = [self._keep(n, n) if n in self._homes else "None" for n in region.outputs]
            arguments += f", {_tuple(targets)}"
        elif not region.reads_tensors:
            arguments += f", {self._text(region.device)}"
        call = f"{self._global(function, 'fusion')}({arguments})"
        results = ["_" if node in self._homes else self._define(node) for node in region.outputs]
        line = call if set(results) <= {"_"} else f"[{', '.join(results)}] = {call}"
        if executable.fusion.lookups:
            caught, convert = (
                self._global(InputError, "input_error"),
                self._global(_as_eager, "as_eager"),
            )
            line = f"try: {line}\n    except {caught} as Error: raise {convert}(Error) from None"
        self._emit(line)
        self._exact.update(node for node in region.outputs if fakes.is_dense(fake(node)))
        for node in region.writes:
            self._names[node] = self._names[fakes.source(node)]

    def call(self, node: Node) -> None:
        self._make_views(node)
        self._call(node)

    def notify(self, function: Callable[[], None]) -> None:
        self._emit(f"{self._global(function, 'tick')}()")

    def finish(self, write_plain: Callable[[], Wrapper]) -> str:
        """`write_plain` gives a wrapper that keeps nothing between calls."""
        output = self._graph.output_node()
        self._make_views(output)
        if self._homes:
            # A dispatch mode may hold on to any tensor it sees, or answer an op without running it.
            modes = self._global(torch._C._len_torch_dispatch_stack, "count_modes")
            plain = self._global(write_plain().function, "run_plainly")
            self._first.insert(0, f"if {modes}(): return {plain}(inputs)")
        if count := len(self._workspace.places):
            names = ", ".join(map(_kept, range(count)))
            self._first.append(f"[{names}], Arena = {self._global(self._workspace.take, 'take')}()")
            self._emit(f"{self._global(self._workspace.give_back, 'give_back')}(Arena)")
        self._emit(f"return {self._text(output.args[0])}")
        body: list[str] = []
        later = set(self._lasting)
        for text, variables in reversed(self._lines):
            dead = [name for name in dict.fromkeys(variables) if name not in later]
            later.update(dead)
            if dead and body:
                body.append(f"del {', '.join(dead)}")
            body.append(text)
        return "\n    ".join(["def run(inputs):", *self._first, *reversed(body)]) + "\n"

    def _viewed(self, node: Node) -> list[Node]:
        return [fakes.source(node)] if self._support.kinds.get(node) is Kind.VIEW else []

    def _tracked(self, node: Node) -> list[Node]:
        """To autograd, an unsafe view is a new tensor."""
        return [] if node.target is aten._unsafe_view.default else self._viewed(node)

    def _keep(self, node: Node, base: Node) -> str:
        name = self._names[node] = _kept(self._workspace.number(self._homes[base], fake(node)))
        self._lasting.add(name)
        return name

    def _make_views(self, reader: Node) -> None:
        """Have PyTorch make the views and factories that `reader` needs."""
        shortcuts: dict[Node, Node | None] = {}

        def missing(node: Node) -> list[Node]:
            base = shortcuts[node] = self._shortcut(node)
            operands = [base] if base else node.all_input_nodes
            return [each for each in operands if each not in self._names]

        for node in postorder([n for n in reader.all_input_nodes if n not in self._names], missing):
            if (base := shortcuts[node]) is None:
                self._call(node)
            elif base in self._homes and is_static(fake(node)):
                self._keep(node, base)
            elif node not in self._returned and layout(fake(node)) == layout(fake(base)):
                self._names[node] = self._names[base]
            else:
                self._view(node, base)

    def _view(self, node: Node, base: Node) -> None:
        view = fake(node)
        offset = expression(view.storage_offset()) - expression(fake(base).storage_offset())
        sizes, strides = self._sizes(view.shape), self._sizes(view.stride())
        arguments = f"{self._text(base)}, {sizes}, {strides}, {self._size(offset)}"
        self._emit(f"{self._define(node)} = {self._global(_reinterpret, 'view')}({arguments})")

    def _shortcut(self, node: Node) -> Node | None:
        """The base of a chain of views, if one step from it can stand for the chain."""
        view, base = fake(node), postorder([node], self._viewed)[0]
        if base not in self._exact or not isinstance(view, torch.Tensor):
            return None
        if node in self._returned and self._tracked(node):
            return None
        numbers = (*layout(view), expression(fake(base).storage_offset()))
        return base if all(map(self._can_spell, numbers)) else None

    def _can_spell(self, size: Any) -> bool:
        if isinstance(size, int):
            return True
        return bool(size.is_polynomial()) and all(s in self._symbols for s in size.free_symbols)

    def _size(self, size: Any) -> str:
        if isinstance(size, int):
            return str(size)
        names = {symbol: type(symbol)(self._symbols[symbol]) for symbol in size.free_symbols}
        return str(size.xreplace(names))

    def _sizes(self, sizes: Iterable[Any]) -> str:
        return _tuple([self._size(expression(size)) for size in sizes])

    def _call(self, node: Node) -> None:
        arguments = [*map(self._text, node.args)]
        if fakes.is_getitem(node):
            call = "{}[{}]".format(*arguments)
        else:
            function = _BINDINGS.get(node.target, node.target)
            name = getattr(function, "__name__", "function").partition(".")[0]
            if type(function) is torch._ops.OpOverload:
                function = function._op  # what its `__call__` passes everything on to
            arguments += [f"{key}={self._text(value)}" for key, value in node.kwargs.items()]
            if node in self._homes:
                arguments.append(f"out={self._keep(node, node)}")
            call = f"{self._global(function, name)}({', '.join(arguments)})"
        self._emit(call if node in self._homes else f"{self._define(node)} = {call}")
        if is_product(node):
            self._exact.add(node)
        elif fakes.is_getitem(node) and is_attention(fakes.source(node)) and node.args[1] == 0:
            self._require_layout(node)

    def _require_layout(self, node: Node) -> None:
        """One check is quicker than the chain of views that would otherwise follow."""
        value = fake(node)
        if not all(map(self._can_spell, layout(value))):
            return
        # PyTorch's check is slow, so it only reports. It ignores axes of size 1 too.
        axes = [axis for axis, size in enumerate(value.shape) if expression(size) != 1]
        if axes:
            self._emit(f"Strides = {self._text(node)}.stride()")
            tests = (f"Strides[{a}] != {self._size(expression(value.stride(a)))}" for a in axes)
            wanted = f"{self._sizes(value.shape)}, {self._sizes(value.stride())}"
            check = f"{self._global(_assert_layout, 'check')}({self._text(node)}, {wanted})"
            self._emit(f"if {' or '.join(tests)}: {check}")
        self._exact.add(node)

    def _emit(self, text: str) -> None:
        self._lines.append(_Line(text, self._used))
        self._used = []

    def _define(self, node: Node) -> str:
        self._names[node] = f"{node.name}_" if node.name == "inputs" else node.name
        return self._text(node)

    def _global(self, value: object, name: str) -> str:
        """Globals are in capitals, which keeps them apart from the nodes' names."""
        if id(value) not in self._globals:
            stem = name.upper() if name.isidentifier() else "FUNCTION"
            self._globals[id(value)] = f"{stem}_{len(self._globals)}"
            self.namespace[self._globals[id(value)]] = value
        return self._globals[id(value)]

    def _text(self, value: Any) -> str:
        if isinstance(value, Node):
            if value.op != "get_attr" and type(fake(value)) not in fakes.SYMBOL_DTYPES:
                self._used.append(self._names[value])
            return self._names[value]
        if isinstance(value, list):
            return f"[{', '.join(map(self._text, value))}]"
        if isinstance(value, tuple):
            return _tuple([*map(self._text, value)])
        if isinstance(value, dict):
            items = (f"{self._text(key)}: {self._text(item)}" for key, item in value.items())
            return f"{{{', '.join(items)}}}"
        if type(value) in (bool, int, str, type(None)) or (
            type(value) is float and math.isfinite(value)
        ):
            return repr(value)
        return self._global(value, type(value).__name__)


def _as_eager(error: InputError) -> InputError:
    return BadIndexError(*error.args) if "index out of range" in str(error) else error


def _filler(launch: Launch) -> Launch:
    if isinstance(launch, Launcher):
        return launch.fill
    return functools.partial(_launch_and_copy, launch)


def _launch_and_copy(launch: Launch, inputs: Sequence[Any], targets: Sequence[Any]) -> list[Any]:
    """`Launcher.fill` for a launch that a tool has wrapped."""
    pairs = zip(targets, launch(inputs), strict=True)
    return [result if target is None else target.copy_(result) for target, result in pairs]


def _kept(number: int) -> str:
    """The capital keeps it apart from the nodes' names."""
    return f"Kept{number}"


def _tuple(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"
