"""Decides which ops of a graph we take, and says why the others stay with PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fuser import settings
from fuser.errors import DefinitionError
from fuser.frontends.torch_backend import fakes
from fuser.frontends.torch_backend.fakes import DTYPES, SYMBOL_DTYPES, fake, hint, tensors_of
from fuser.frontends.torch_backend.refusals import eager_refusal
from fuser.frontends.torch_backend.rules import RULES, Kind, UnsupportedError
from fuser.frontends.torch_backend.subgraphs import bodies, graph_of, has_inner_rule, is_control
from fuser.frontends.torch_backend.translation import FusedPart, signature, translate
from fuser.graphs import postorder
from fuser.ir.scalars import TRUE, integer
from fuser.ir.sizes import product
from fuser.passes.products import Product

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "_linear_pointwise")
_CONVOLUTIONS = ("convolution", "convolution_backward")
_MOVES = ("_to_copy", "clone", "copy", "embedding", "index", "index_select", "gather", "flip")
_CASTS = (torch.ops.aten._to_copy.default, torch.ops.prims.convert_element_type.default)
_INDICES = (torch.int32, torch.int64)
_REASONS = {
    **dict.fromkeys(_CONVOLUTIONS, "a convolution"),
    **dict.fromkeys(
        ("empty", "empty_like", "empty_strided", "new_empty"),
        "only an allocation",
    ),
}

# Says why no fusion can run on a device, if none can.
Obstacle = Callable[[torch.device], str | None]

_DEPENDS_ON_DATA = "a size or number depends on data"


@dataclass
class Support:
    kinds: dict[Node, Kind] = field(default_factory=dict)
    # For each op that stays, other than arithmetic on sizes.
    reasons: dict[Node, str] = field(default_factory=dict)
    # Ops that we added, and the op of the user's that each helps to compute.
    parts: dict[Node, Node] = field(default_factory=dict)
    # Whatever else the report should say.
    notes: list[str] = field(default_factory=list)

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
    return torch.Tag.nondeterministic_seeded in getattr(wrapped_op(node), "tags", ())


def find_support(graph: Graph, obstacle: Obstacle | None = None, is_body: bool = False) -> Support:
    support = Support()
    trials: dict[Hashable, str | None] = {}
    missized = _missized(graph)
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if fakes.is_getitem(node):
            if fakes.source(node) in support.kinds:
                support.kinds[node] = support.kinds[fakes.source(node)]
        elif node in missized:
            support.reasons[node] = _missing_rule(node) or _DEPENDS_ON_DATA
        elif is_product(node) and not (is_body or _is_worth_fusing(node)):
            support.reasons[node] = "a matrix product"
        elif reason := _obstacle_to(node, obstacle) or _trial(node, trials):
            if is_control(node) or not _is_about_sizes(node):
                support.reasons[node] = reason
        else:
            support.kinds[node] = Kind.LOOKUP if is_control(node) else RULES[str(node.target)].kind
    _leave_copies_of_storage(graph, support)
    _leave_gapped_results(graph, support)
    return support


def _obstacle_to(node: Node, obstacle: Obstacle | None) -> str | None:
    if is_control(node):
        return _unreadable(node, obstacle) or _unfit_body(node, obstacle)
    return _missing_rule(node) or _unreadable(node, obstacle)


def _is_worth_fusing(node: Node) -> bool:
    """Whether the compiler would write this product as code, at the traced call's sizes."""
    if "products" in settings.options().disabled_passes:
        return False
    *bias, x, y = operands = [each for each in node.args if isinstance(each, Node)]
    sizes = [hint(size) for each in (x, y) for size in fake(each).shape]
    if str(node.target) not in RULES or None in sizes or fake(node).dtype not in DTYPES:
        return False
    *batch, rows, depth = (integer(hint(size)) for size in (1, 1, *fake(x).shape))
    columns = integer(hint(fake(y).shape[-1]) if fake(y).ndim > 1 else 1)
    behind = postorder(operands[-2:], lambda each: each.all_input_nodes[:1] * _is_view(each))
    ahead = postorder([node], lambda each: filter(_is_view, each.users))
    readers = (user for each in ahead for user in each.users)
    found = Product(
        DTYPES[fake(node).dtype],
        product(batch),
        rows,
        depth,
        columns,
        widens=any(each.target in _CASTS for each in behind),
        has_neighbour=bool(bias) or any(map(_is_other_work, (*behind, *readers))),
    )
    return found.is_code(is_gpu=fake(node).device.type != "cpu") is TRUE


def _is_other_work(node: Node) -> bool:
    return str(node.target) in RULES and not _is_view(node) and not is_product(node)


def _is_view(node: Node) -> bool:
    rule = RULES.get(str(node.target))
    return rule is not None and rule.kind is Kind.VIEW


def _missized(graph: Graph) -> set[Node]:
    """What follows from a `_unique` that has a fixed length, as torch 2.10 records it."""
    found: set[Node] = set()
    for node in graph.nodes:
        is_unique = node.target is torch.ops.aten._unique.default
        if not found.isdisjoint(node.all_input_nodes) or (
            is_unique and hint(fake(node)[0].numel()) is not None
        ):
            found.add(node)
    return found


def _unfit_body(node: Node, obstacle: Obstacle | None) -> str | None:
    for graph in bodies(node):
        support = find_support(graph, obstacle, is_body=True)
        for inner in graph.nodes:
            if inner.op == "get_attr" and not graph_of(inner):
                return "its body holds a constant tensor"
            is_ours = inner.op != "call_function" or inner in support.kinds or has_inner_rule(inner)
            if not is_ours and not fakes.is_getitem(inner):
                reason = support.reasons.get(inner, "fuser has no rule for it")
                return f"its body has {inner.target}, which stays: {reason}"
    return None


def _is_about_sizes(node: Node) -> bool:
    """Whether it only reads sizes, or computes or checks numbers."""
    if tensors_of(fake(node)):
        return False
    reads_tensors = any(tensors_of(fake(each)) for each in node.all_input_nodes)
    is_higher_order = isinstance(node.target, torch._ops.HigherOrderOperator)
    return _family(node).startswith(("sym_", "_assert_tensor_metadata")) or not (
        reads_tensors or is_higher_order
    )


def wrapped_op(node: Node) -> Any:
    """The op that a higher-order one runs, as under `checkpoint`; otherwise the node's own."""
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return next((a for a in node.args if isinstance(a, torch._ops.OpOverload)), node.target)
    return node.target


def _missing_rule(node: Node) -> str | None:
    if str(node.target) in RULES:
        return None
    if is_attention(node):
        return "attention"
    if str(node.target).startswith("fuser.run"):
        return "it is a fusion of your own"
    if _is_random(node):
        return "it draws from PyTorch's generator"
    if not isinstance(node.target, torch._ops.OpOverload):
        return "not an ATen op"
    if mutates(node):
        return "it changes an input that something else reads or computes"
    return _REASONS.get(_family(node), "fuser has no rule for it")


def _unreadable(node: Node, obstacle: Obstacle | None) -> str | None:
    values = [fake(each) for each in (node, *node.all_input_nodes) if not graph_of(each)]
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
        if obstacle and (reason := obstacle(tensor.device)):
            return reason
    if len({tensor.device for tensor in tensors}) != 1 or node.kwargs.get("pin_memory"):
        return "it involves more than one device"
    numbers = [value for value in values if type(value) in SYMBOL_DTYPES]
    numbers += [number for tensor in tensors for number in (*tensor.shape, *tensor.stride())]
    if any(hint(number) is None for number in numbers):
        return _DEPENDS_ON_DATA
    if is_control(node):
        return None
    if any(DTYPES[tensor.dtype].is_float8 for tensor in tensors) and not _only_moves(node):
        return "it computes in float8"
    is_empty = [0 in map(hint, tensor.shape) for tensor in tensors]
    has_indices = any(t.dtype in _INDICES and not e for t, e in zip(tensors, is_empty, strict=True))
    if RULES[str(node.target)].kind is Kind.LOOKUP and is_empty[0] and has_indices:
        return "its result is empty, and only its indices matter"
    return None


def _only_moves(node: Node) -> bool:
    return (
        RULES[str(node.target)].kind is Kind.VIEW
        or _family(node) in _MOVES
        or (node.target is torch.ops.prims.convert_element_type.default)
    )


def _trial(node: Node, trials: dict[Hashable, str | None]) -> str | None:
    """Translate the op alone, to learn whether its rule takes these arguments, as eager must."""
    region = FusedPart([node])
    key = signature(region)
    if key not in trials:
        try:
            translate(region)
            trials[key] = None
            if not is_control(node) and RULES[str(node.target)].kind is not Kind.VIEW:
                trials[key] = eager_refusal(node.target, *map_arg((node.args, node.kwargs), fake))
        except UnsupportedError as error:
            trials[key] = str(error)
        except DefinitionError as error:
            trials[key] = str(error).removeprefix(f"{fakes.user_line(node)}: ")
    return trials[key]


def _leave_copies_of_storage(graph: Graph, support: Support) -> None:
    """Eager's copy of a changed tensor keeps all of its storage, which `as_strided` can read."""
    reached: set[Node] = set()
    for node in reversed(graph.nodes):
        family = _family(node)
        is_copy = family == "copy" or family.endswith("_scatter")
        if node in reached and is_copy and node in support.kinds:
            del support.kinds[node]
            support.reasons[node] = "`as_strided` reads the storage around its result"
        passes_on = is_copy or fakes.is_getitem(node) or getattr(node.target, "is_view", False)
        if family.startswith("as_strided") or (node in reached and passes_on):
            reached.add(fakes.source(node))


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


def is_write(node: Node) -> bool:
    """Whether this is how AOTAutograd stores a new value into an input."""
    return node.target is torch.ops.aten.copy_.default and fakes.source(node).op == "placeholder"
