"""The passes, each from a fusion to a fusion that computes the same."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from fuser.arguments import Argument
from fuser.errors import FuserError
from fuser.ir.evaluate_scalars import evaluator
from fuser.ir.nodes import Fusion
from fuser.ir.verify import verify
from fuser.passes.common_subexpressions import merge_common_subexpressions
from fuser.passes.concretization import concretize
from fuser.passes.hoisting import hoist_checks
from fuser.passes.products import is_matrix_product, products_as_code
from fuser.passes.reshapes import move_reshapes
from fuser.passes.simplification import simplify
from fuser.passes.sizes import replace_sizes
from fuser.passes.unread_indices import check_unread_indices
from fuser.settings import Options

# Verifying costs half as much as a pass, so a program of more tensors is verified once.
_MOST_VERIFIED_THROUGHOUT = 200


def optimize(
    fusion: Fusion,
    arguments: Sequence[Argument],
    options: Options,
    observe: Callable[[str, Fusion], None] | None = None,
    general: bool = False,
    is_gpu: bool = False,
    made_up: bool = False,
) -> Fusion:
    """Make the variant of `fusion` that serves `arguments`, and show `observe` each step.

    A `general` one assumes no more of their sizes than which axes stretch. Sizes that are
    `made_up` choose no product's form.
    """
    evaluate = None if general else evaluator(arguments)
    passes: dict[str, Callable[[Fusion], Fusion]] = {
        # First: an axis that stretches must not join the exact map.
        "concretize": partial(concretize, arguments=arguments, general=general),
        # Before replace_sizes, so that the axes of a product join the exact map.
        "products": partial(
            products_as_code, evaluate=None if made_up else evaluate, is_gpu=is_gpu
        ),
        # Before simplify, which then sees one extent where there were several.
        "replace_sizes": partial(replace_sizes, representative=options.representative),
        # Before simplify, which then sees indices without their clamps.
        "hoist_checks": partial(hoist_checks, evaluate=evaluate),
        "simplify": simplify,
        # After those two, which make equal shapes look equal.
        "common_subexpressions": merge_common_subexpressions,
        # Before dead_code, since a gather that nothing reads has indices too.
        "unread_indices": check_unread_indices,
        "dead_code": Fusion.without_dead_code,
        # Last, so that it sees which shapes are equal, and only the readers that matter.
        "move_reshapes": move_reshapes,
    }
    optional = list(passes)[1:]
    for name in sorted(options.disabled_passes):
        if name not in optional:
            raise FuserError(
                f"Cannot disable the pass {name!r}. Choose from {', '.join(optional)}."
            )
    is_small = len(fusion.tensors()) <= _MOST_VERIFIED_THROUGHOUT
    # A flow's products are left to `sequencing`.
    idle = {"products"} if fusion.flow else {"hoist_checks"}
    if not any(map(is_matrix_product, fusion.tensors())):
        idle.add("products")
    if (given := fusion.directions) and (given.tensors or given.is_plain):
        # These would replace the tensors that have loops from the user.
        idle |= {"products", "simplify", "common_subexpressions", "move_reshapes"}
    for name, run in passes.items():
        if name not in options.disabled_passes and name not in idle:
            fusion = run(fusion)
            if is_small:
                verify(fusion, name)
            if observe:
                observe(name, fusion)
    if not is_small:
        verify(fusion, "the passes")
    return fusion
