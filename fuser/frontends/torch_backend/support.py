"""Decides which ops of a graph we take, and says why the others stay with PyTorch."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from fuser.errors import DefinitionError
from fuser.frontends.torch_backend import fakes
from fuser.frontends.torch_backend.fakes import DTYPES, SYMBOL_DTYPES, fake, hint, tensors_of
from fuser.frontends.torch_backend.rules import RULES, Kind, UnsupportedError
from fuser.frontends.torch_backend.translation import Region, signature, translate

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "_linear_pointwise")
_CONVOLUTIONS = ("convolution", "convolution_backward")
_REASONS = {
    **dict.fromkeys(_PRODUCTS, "a matrix product"),
    **dict.fromkeys(_CONVOLUTIONS, "a convolution"),
    **dict.fromkeys(("empty", "empty_like", "empty_strided", "new_empty"), "only an allocation"),
}


@dataclass
class Support:
    kinds: dict[Node, Kind] = field(default_factory=dict)
    # For each op that stays, other than arithmetic on sizes.
    reasons: dict[Node, str] = field(default_factory=dict)
    # Ops that we added, and the op of the user's that each helps to compute.
    parts: dict[Node, Node] = field(default_factory=dict)
    # Ops of ours that end a fusion: their readers get them from memory.
    stored: set[Node] = field(default_factory=set)

    def is_repeated(self, node: Node) -> bool:
        return node in self.kinds and self.kinds[node].is_repeated

    def is_computed(self, node: Node) -> bool:
        return node in self.kinds and not self.kinds[node].is_repeated


def mutates(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _family(node: Node) -> str:
    """The name of one of PyTorch's own ops, with no namespace or overload."""
    namespace, _, rest = str(node.target).partition(".")
    return rest.partition(".")[0] if namespace in ("aten", "mkldnn") else ""


def is_product(node: Node) -> bool:
    return _family(node) in _PRODUCTS


def is_attention(node: Node) -> bool:
    return _family(node).startswith("_scaled_dot_product")


def only_reads(node: Node) -> bool:
    """Whether this op of PyTorch's is known to let go of its operands, and to return no alias."""
    return is_product(node) or is_attention(node) or _family(node) in _CONVOLUTIONS


def _is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def find_support(graph: Graph) -> Support:
    support = Support()
    trials: dict[Hashable, str | None] = {}
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if fakes.is_getitem(node):
            if fakes.source(node) in support.kinds:
                support.kinds[node] = support.kinds[fakes.source(node)]
        elif reason := _missing_rule(node) or _unreadable(node) or _trial(node, trials):
            if tensors_of(fake(node)):
                support.reasons[node] = reason
        else:
            support.kinds[node] = RULES[str(node.target)].kind
    _leave_gapped_results(graph, support)
    return support


def _missing_rule(node: Node) -> str | None:
    if str(node.target) in RULES:
        return None
    if not isinstance(node.target, torch._ops.OpOverload):
        return "not an ATen op"
    if is_attention(node):
        return "attention"
    if _is_random(node):
        return "it draws from PyTorch's generator"
    if mutates(node):
        return "it changes an input that something else reads or computes"
    return _REASONS.get(_family(node), "fuser has no rule for it")


def _unreadable(node: Node) -> str | None:
    values = [fake(each) for each in (node, *node.all_input_nodes)]
    if any(value is None for value in values):
        return "PyTorch did not record its operands"
    tensors = [tensor for value in values for tensor in tensors_of(value)]
    for tensor in tensors:
        if tensor.dtype not in DTYPES:
            return f"a tensor is {tensor.dtype}"
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
            return "a tensor is sparse, nested or lazily negated"
        if tensor.device.type not in ("cpu", "cuda"):
            return f"a tensor is on the {tensor.device.type} device"
    if len({tensor.device for tensor in tensors}) != 1 or node.kwargs.get("pin_memory"):
        return "it involves more than one device"
    numbers = [value for value in values if type(value) in SYMBOL_DTYPES]
    numbers += [number for tensor in tensors for number in (*tensor.shape, *tensor.stride())]
    if any(hint(number) is None for number in numbers):
        return "a size or number depends on data"
    return None


def _trial(node: Node, trials: dict[Hashable, str | None]) -> str | None:
    """Translate the op alone, to learn whether its rule takes these arguments."""
    region = Region([node])
    key = signature(region)
    if key not in trials:
        try:
            translate(region)
            trials[key] = None
        except UnsupportedError as error:
            trials[key] = str(error)
        except DefinitionError as error:
            trials[key] = str(error).removeprefix(f"{fakes.user_line(node)}: ")
    return trials[key]


def _leave_gapped_results(graph: Graph, support: Support) -> None:
    """Our results are dense, so PyTorch computes any other whose strides it can observe."""
    observed: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in observed and support.is_computed(node):
            if fakes.is_getitem(node):
                observed.add(fakes.source(node))
            elif not all(map(fakes.is_dense, tensors_of(fake(node)))):
                support.reasons[node] = "its result is not dense in memory"
                for each in (node, *filter(fakes.is_getitem, node.users)):
                    del support.kinds[each]
        if node not in support.kinds or (node in observed and support.is_repeated(node)):
            # `copy_` reads its source in any layout.
            observed.update(() if is_write(node) else node.all_input_nodes)


def may_move_inputs(node: Node) -> bool:
    """Whether it could give an input other memory, as `set_` does, and any custom op might."""
    if mutates(node):
        return not is_write(node)
    return getattr(node.target, "namespace", "aten") not in ("aten", "prims", "mkldnn")


def is_write(node: Node) -> bool:
    """Whether this is how AOTAutograd stores a new value into an input."""
    return node.target is torch.ops.aten.copy_.default and fakes.source(node).op == "placeholder"
