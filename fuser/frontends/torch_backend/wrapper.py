"""Writes the Python function that runs a graph: one line for each launch and each PyTorch op."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from fuser.executable import Executable
from fuser.frontends.torch_backend import fakes
from fuser.frontends.torch_backend.fakes import expression, fake
from fuser.frontends.torch_backend.partition import Step
from fuser.frontends.torch_backend.rules import Kind
from fuser.frontends.torch_backend.support import Support, is_attention, is_product
from fuser.frontends.torch_backend.translation import Region
from fuser.graphs import postorder

aten = torch.ops.aten

# Their own bindings are quicker to call than `torch.ops`.
_BINDINGS: dict[Any, Callable[..., Any]] = {
    aten.mm.default: torch.mm,
    aten.addmm.default: torch.addmm,
    aten.bmm.default: torch.bmm,
}
# (base, sizes, strides, further offset) gives a tensor on the base's memory, with no dispatch.
_reinterpret = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
_assert_layout = torch._C._dynamo.guards.assert_size_stride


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
    executables: Mapping[Region, Executable],
    guarded_inputs: bool,
) -> Wrapper:
    """`guarded_inputs` says that each call's inputs have the strides of the fake ones."""
    writer = _Writer(module, support, guarded_inputs)
    for step in steps:
        if isinstance(step, Region):
            writer.launch(step, executables[step])
        elif step.op == "call_function":
            writer.call(step)
    source = writer.finish()
    exec(compile(source, "<fuser graph>", "exec"), writer.namespace)
    return Wrapper(writer.namespace.pop("run"), source)


class _Writer:
    def __init__(self, module: GraphModule, support: Support, guarded_inputs: bool) -> None:
        self.namespace: dict[str, Any] = {}
        self._support, self._graph = support, module.graph
        self._globals: dict[int, str] = {}
        self._names: dict[Node, str] = {}
        self._symbols: dict[Any, str] = {}
        self._lines: list[_Line] = []
        self._used: list[str] = []
        # Nodes whose strides are certain to be those of their fake tensors.
        self._exact: set[Node] = set()
        # A view that leaves the graph has to be a real one, which shares its base's version.
        self._returned = set(postorder(self._graph.output_node().all_input_nodes, self._viewed))

        inputs = [node for node in self._graph.nodes if node.op == "placeholder"]
        self._emit(f"[{', '.join(map(self._define, inputs))}] = inputs")
        self._lines.append(_Line("inputs.clear()", []))
        for node in inputs:
            if isinstance(fake(node), torch.SymInt):
                self._symbols[expression(fake(node))] = self._names[node]
        for node in self._graph.find_nodes(op="get_attr"):
            self._names[node] = self._global(operator.attrgetter(node.target)(module), "constant")
        if guarded_inputs:
            self._exact.update(inputs)

    def launch(self, region: Region, executable: Executable) -> None:
        arguments = self._text(region.inputs)
        if not any(isinstance(fake(node), torch.Tensor) for node in region.inputs):
            arguments += f", {self._text(region.device)}"
        call = f"{self._global(executable.launch, 'fusion')}({arguments})"
        results = ", ".join(map(self._define, region.outputs))
        self._emit(f"[{results}] = {call}" if results else call)
        self._exact.update(node for node in region.outputs if fakes.is_dense(fake(node)))
        for node in region.writes:
            self._names[node] = self._names[fakes.source(node)]

    def call(self, node: Node) -> None:
        self._make_views(node)
        self._call(node)

    def finish(self) -> str:
        output = self._graph.output_node()
        self._make_views(output)
        self._emit(f"return {self._text(output.args[0])}")
        body: list[str] = []
        later: set[str] = set()
        for text, variables in reversed(self._lines):
            dead = [name for name in dict.fromkeys(variables) if name not in later]
            later.update(dead)
            if dead and body and not text.endswith("= inputs"):
                body.append(f"del {', '.join(dead)}")
            body.append(text)
        return "\n    ".join(["def run(inputs):", *reversed(body)]) + "\n"

    def _viewed(self, node: Node) -> list[Node]:
        return [fakes.source(node)] if self._support.kinds.get(node) is Kind.VIEW else []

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
                continue
            view = fake(node)
            if fakes.layout(view) == fakes.layout(fake(base)):
                self._names[node] = self._names[base]
                continue
            offset = expression(view.storage_offset()) - expression(fake(base).storage_offset())
            sizes, strides = self._sizes(view.shape), self._sizes(view.stride())
            arguments = f"{self._text(base)}, {sizes}, {strides}, {self._size(offset)}"
            self._emit(f"{self._define(node)} = {self._global(_reinterpret, 'view')}({arguments})")

    def _shortcut(self, node: Node) -> Node | None:
        """The base of a chain of views, if one step from it can stand for the chain."""
        view, base = fake(node), postorder([node], self._viewed)[0]
        if node in self._returned or base not in self._exact or not isinstance(view, torch.Tensor):
            return None
        numbers = (*fakes.layout(view), expression(fake(base).storage_offset()))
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
            call = f"{self._global(function, name)}({', '.join(arguments)})"
        self._emit(f"{self._define(node)} = {call}")
        if is_product(node):
            self._exact.add(node)
        elif fakes.is_getitem(node) and is_attention(fakes.source(node)) and node.args[1] == 0:
            self._require_layout(node)

    def _require_layout(self, node: Node) -> None:
        """One check is quicker than the chain of views that would otherwise follow."""
        value = fake(node)
        if all(map(self._can_spell, fakes.layout(value))):
            sizes, strides = self._sizes(value.shape), self._sizes(value.stride())
            check = self._global(_assert_layout, "check")
            self._emit(f"{check}({self._text(node)}, {sizes}, {strides})")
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


def _tuple(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"
