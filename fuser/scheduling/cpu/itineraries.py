"""Which bytes each band of a launch's tasks touches, so that launches can follow one another in
waves. See runtime/native/waves.c."""

from __future__ import annotations

from collections.abc import Iterator

from fuser.analysis.algebra import Fixed, Index, Var
from fuser.ir.domains import IterDomain, Merge, Split
from fuser.ir.scalars import ONE, ZERO, Scalar, fold, integer
from fuser.ir.sizes import compute, product, times
from fuser.scheduling.accesses import Survey
from fuser.scheduling.loop_domain import Parallel
from fuser.scheduling.schedule import Itinerary, Schedule, Touch
from fuser.segmentation.groups import Kind
from fuser.segmentation.segments import Segment
from fuser.segmentation.storage import Allocation, Storage
from fuser.sequencing.steps import KernelLoop, Repeat, Steps, walk


def in_pointwise_loops(steps: Steps) -> set[Segment]:
    """The segments of the loops that have no other kind of kernel, and call no library."""
    found: set[Segment] = set()
    for loop in (step for step in walk(steps) if isinstance(step, Repeat)):
        work = [step for step in walk(loop.body) if isinstance(step, Segment | KernelLoop)]
        pointwise = [s for s in work if isinstance(s, Segment) and s.group.kind is Kind.POINTWISE]
        if len(pointwise) == len(work):
            found.update(pointwise)
    return found


def itinerary_of(schedule: Schedule, segment: Segment, storage: Storage) -> Itinerary | None:
    """Of an automatic pointwise schedule that moves evenly through each array, and reads nearby."""
    survey = Survey(schedule, segment, storage)
    lead, size, band_tasks = _bands(schedule)
    accesses = survey.nests[0]
    if lead is not None and not _reads_nearby(
        survey, survey.variables[survey.innermost_root(lead)]
    ):
        return None
    merged = set(_roots_of(lead, schedule)) if lead else set()
    ends: dict[tuple[Allocation, bool, Scalar], list[tuple[Scalar, Scalar]]] = {}
    for is_written, addresses in enumerate((accesses.loads, accesses.stores)):
        for tensor, address in addresses:
            if not _is_affine(address):
                return None
            along = lead and survey.stride(address, lead)
            stride = _scalar(along) if along else ZERO
            spans = [times(stride, compute("sub", size, 1))]
            for axis, variable in survey.variables.items():
                slope, address = address.divided((variable,))
                if axis not in merged:
                    spans.append(times(_scalar(slope), compute("sub", axis.extent, 1)))
            low, high = (
                fold("add", [_scalar(address), *(compute(op, span, 0) for span in spans)], ZERO)
                for op in ("minimum", "maximum")
            )
            item = integer(tensor.dtype.itemsize)
            key = storage.locations[tensor].allocation, bool(is_written)
            band = times(low, item), times(compute("add", high, 1), item)
            ends.setdefault((*key, product([stride, size, item])), []).append(band)
    reaches = []
    for (allocation, written, step), bands in ends.items():
        starts, stops = zip(*bands, strict=True)
        start, stop = fold("minimum", starts, ZERO), fold("maximum", stops, ZERO)
        reaches.append(Touch(allocation, written, start, stop, step))
    return Itinerary(band_tasks, tuple(reaches))


def _bands(schedule: Schedule) -> tuple[IterDomain | None, Scalar, Scalar]:
    """The axis that the tasks go along, the turns of it in one band, and the tasks in one."""
    outer = schedule.outer
    axis = next((axis for axis, kind in outer.parallel.items() if kind is Parallel.TASK), None)
    if axis is None:
        return None, ONE, ONE
    merges = {each.result: each for each in outer.transforms if isinstance(each, Merge)}
    splits = {each.outer: each for each in outer.transforms if isinstance(each, Split)}
    inner = []
    while axis in merges:
        inner.append(merges[axis].inner.extent)
        axis = merges[axis].outer
    if axis in splits:
        return splits[axis].source, splits[axis].inner.extent, product(inner)
    return axis, ONE, product(inner)


def _roots_of(axis: IterDomain, schedule: Schedule) -> Iterator[IterDomain]:
    for merge in schedule.outer.transforms:
        if isinstance(merge, Merge) and merge.result is axis:
            yield from (*_roots_of(merge.outer, schedule), *_roots_of(merge.inner, schedule))
            return
    yield axis


def _reads_nearby(survey: Survey, along: Var) -> bool:
    """A read from the far side of an array, as in a roll, waits for all of the launch before."""
    first: dict[object, tuple[int, Index]] = {}
    for read in survey.nests[0].reads:
        for axis, index in enumerate(read.position):
            if along in index.variables:
                known_axis, known = first.setdefault(read.tensor, (axis, index))
                if known_axis != axis or (index - known).constant is None:
                    return False
    return True


def _is_affine(address: Index) -> bool:
    return all(isinstance(atom, Fixed | Var) for atom in address.atoms) and all(
        sum(isinstance(atom, Var) for atom in term) < 2 for term in address.terms
    )


def _scalar(index: Index) -> Scalar:
    terms = (
        product([integer(factor), *(atom.scalar for atom in term if isinstance(atom, Fixed))])
        for term, factor in index.terms.items()
    )
    return fold("add", terms, ZERO)
