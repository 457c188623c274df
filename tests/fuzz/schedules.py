"""Random schedules for small programs. Each must give the right results or a `ScheduleError`.

Half shape tensors' loops, as a user of nvFuser would. The others are the automatic script of a
kernel, edited at random.
"""

import contextlib
import functools
import random
import re
from collections import Counter
from dataclasses import dataclass, replace
from unittest import mock

from fuser import ScheduleError, pipeline, settings
from fuser.errors import InputError
from fuser.executable import describe
from fuser.frontends.dsl.definition import fusion_of, with_random_state
from fuser.ir.evaluate_scalars import evaluator
from fuser.runtime.building.toolchain import host_cpu
from fuser.scheduling.language.calls import Axis, Call, format_script, launches, with_numbers
from fuser.scheduling.replay import guards_of, replay, script_of
from fuser.targets import Gpu
from tests.fuzz import generate as programs
from tests.fuzz.compare import check
from tests.fuzz.programs import Program, run

SCHEDULES_FOR_EACH = 8
FACTORS = (1, 2, 2, 3, 4, 4, 4, 5, 7, 8, 8, 16, 32, 32, 64, 100)
_NAMES = {"suppress": contextlib.suppress, "ScheduleError": ScheduleError}


def _normalize(d):
    """Pass over rows twice, and perhaps add up the columns too."""
    x, _ = d.ranked(2)
    if d.chance(0.4):
        x = d.op(
            "tanh" if x.dtype.is_float else "set", d.op("add", x, d.partner(x.dims, exact=True))
        )
    axes = (
        [len(x.dims) - 1] if d.chance(0.7) else d.rng.sample(range(len(x.dims)), 2)[d.chance(0.6) :]
    )
    y = d.op("sub", x, d.op(d.rng.choice(["sum", "max"]), x, sorted(axes), True))
    if d.chance(0.4):
        d.op("add", y, d.op("sum", y, sorted(axes), True))
    if d.chance(0.25):
        d.op("sum", y, [n for n in range(len(x.dims)) if n not in axes] or [0])


_MOVES = {
    programs.elementwise: 4,
    _normalize: 12,
    programs.reduce: 10,
    programs.statistics: 1,
    programs.scan: 2,
    programs.permute: 3,
    programs.broadcast: 1,
    programs.reshape: 1,
    programs.slice_: 1,
    programs.pad: 1,
    programs.cat: 0.5,
    programs.lookup: 0.5,
    programs.scatter: 0.7,
    programs.update: 1,
}


@dataclass(frozen=True)
class Scheduled(Program):
    schedule: tuple[str, ...] = ()

    def define(self):
        fd = super().define()
        run("\n".join(self.schedule), {"fd": fd, **_NAMES})
        return fd

    def check(self, fd, inputs):
        try:
            return check(Program.define(self), inputs, fd.execute) + Counter(ran=1)
        except ScheduleError as error:
            assert re.match(r"program:\d+: ", str(error)), f"It names no call: {error}"
            return Counter(
                {f"refusal {re.sub(r'[^a-z]+', '_', (error.reason or str(error))[-40:])}": 1}
            )

    def script(self):
        imports = "import copy\nfrom contextlib import suppress\nfrom fuser import ScheduleError\n"
        lines = "\n".join(["", "plain = copy.copy(fd)", *self.schedule, ""])
        text = re.sub(r"check\(fd, (.*)\)", r"check(plain, \1, fd.execute)", super().script())
        return imports + re.sub(r"\n(?=check\(|with low)", lambda _: lines, text, count=1)


def _draw(rng):
    return programs.generate(rng.getrandbits(32), _MOVES, rng.randint(1, 3), may_be_huge=False)


@functools.lru_cache(1)
def _program(number):
    rng = random.Random(number)
    # A tensor of rank 0 or 1 has little to schedule.
    while len((program := _draw(rng)).lines[0].dims) < 2 and rng.random() < 0.8:
        pass
    program = program.with_fixed_sizes(rng.choice([0, 2])) if rng.random() < 0.2 else program
    return Scheduled(program.lines, program.calls, has_low_limits=number % 2 == 0)


def generate(seed, target):
    rng, number = random.Random(seed), seed // SCHEDULES_FOR_EACH
    program = _program(number)
    if seed % 2:
        lines = _Writer(rng, program).lines
    else:
        lines = _edited_script(rng, number, host_cpu() if target == "c" else Gpu())
    return replace(program, schedule=tuple(lines), as_shipped=seed % 101 == 0)


def shrink(program, fails):
    for call in program.calls:
        if fails(smaller := replace(program, calls=(call,))):
            program = smaller
            break
    for line in reversed(program.schedule):
        fewer = replace(program, schedule=tuple(each for each in program.schedule if each != line))
        program = fewer if fails(fewer) else program
    return program


class _Writer:
    """Mostly in the usual order, and now and then with a call out of the blue."""

    def __init__(self, rng, program):
        self._rng, self.lines = rng, []
        self._fd = Program.define(program)
        self._names = {"fd": self._fd, **_NAMES}
        self._tensors()
        steps = [self._cache] * rng.choice([0, 0, 1, 2]) + [self._choose]
        steps += [self._transform] * rng.randint(0, 4) + [self._spread("transform_like")]
        steps += [self._rfactor] * rng.choice([0, 0, 1]) + [self._parallelize] * rng.randint(0, 4)
        steps += [self._spread("parallelize_like"), self._own_loops, self._inline]
        for step in steps:
            step()
            if rng.random() < 0.04 and step != self._cache:
                self._choose(anything=True)
                rng.choice([self._transform, self._parallelize, self._place, self._rfactor])()

    def _run(self, line):
        try:
            run(line, self._names)
        except ScheduleError:
            line = f"with suppress(ScheduleError): {line}"
        self.lines.append(line)

    def _tensors(self):
        self._run("tv = fd.sched.tensors()")
        self._tv = self._names["tv"]

    def _choose(self, anything=False):
        def weight(tensor):
            loops = tensor._loops
            bonus = 3 * bool(loops.reduced) + 2 * (not tensor.uses())
            return 1 if anything else 0.01 + (not loops.is_input) * (len(loops.base) + bonus) ** 3

        (self._at,) = self._rng.choices(range(len(self._tv)), [*map(weight, self._tv)])

    def _axes(self):
        return range(len(self._tv[self._at].get_loop_domain()) or 1)

    def _call(self, text):
        self._run(f"tv[{self._at}].{text}")

    def _cache(self):
        self._choose(anything=True)
        self._call("cache_after()" if self._tv[self._at].uses() else "cache_before()")
        self._tensors()

    def _transform(self):
        rng, axes = self._rng, self._axes()
        match rng.choice(["split"] * 3 + ["merge", "merge", "reorder"] * (len(axes) > 1)):
            case "split":
                axis = rng.choice([-1, *axes])
                self._call(f"split({axis}, {rng.choice(FACTORS)}, {rng.random() < 0.85})")
            case "merge":
                pair = rng.sample(axes, 2) if rng.random() < 0.3 else [rng.choice(axes[:-1])]
                self._call(f"merge({', '.join(map(str, pair))})")
            case _:
                self._call(f"reorder({{{rng.choice(axes)}: {rng.choice(axes)}}})")

    def _spread(self, name):
        return lambda: self._rng.random() < 0.9 and self._run(f"fd.sched.{name}(tv[{self._at}])")

    def _rfactor(self):
        reference = self._tv[self._at]
        for number, tensor in enumerate(self._tv):
            axes = [n for n, axis in enumerate(tensor.get_loop_domain()) if axis.is_reduction()]
            if len(axes) > 1:
                chosen = self._rng.sample(axes, self._rng.randrange(1, len(axes)))
                self._run(f"tv[{number}].rfactor({chosen})")
        self._tensors()
        loops = reference._loops.partial or reference._loops
        self._at = next(n for n, tensor in enumerate(self._tv) if tensor._loops is loops)

    def _parallelize(self):
        rng, axes = self._rng, self._axes()
        kinds = ["grid_x"] * 3 + ["block_x"] * 4 + ["vectorize"] * 2 + ["block_y", "unroll"] * 2
        kind = rng.choice([*kinds, "grid_y", "block_z", "unswitch"])
        usual = {"grid_x": axes[0], "vectorize": axes[-1], "block_x": rng.choice(axes[-2:])}
        axis = usual[kind] if kind in usual and rng.random() < 0.7 else rng.choice(axes)
        self._call(f"axis({axis}).parallelize({kind!r})")

    def _place(self):
        self._call(f"set_memory_type({self._rng.choice(['shared', 'shared', 'global'])!r})")

    def _own_loops(self):
        """A cache in shared memory, perhaps with its last loops the other way round."""
        for number, tensor in enumerate(self._tv):
            if tensor._loops.is_cache and self._rng.random() < 0.4:
                self._run(f"tv[{number}].set_memory_type('shared')")
                if self._rng.random() < 0.4:
                    self._run(f"tv[{number}].reorder({{-1: -2}})")

    def _inline(self):
        rng = self._rng
        if (draw := rng.random()) < 0.55:
            self._run("fd.sched.inline_most()")
        elif draw < 0.9:
            position = rng.choice([-1, *self._axes()])
            self._run(f"fd.sched.inline_at(tv[{self._at}], {position}, {rng.random() < 0.7})")


class _Found(Exception):
    pass


@functools.lru_cache(4)
def _kernels(number, call, target):
    """Each segment with its storage and its automatic script, and a way to evaluate sizes."""
    program, found = _program(number), []
    fd = Program.define(program)
    arguments = describe(with_random_state(fd, program.inputs(call), draw=False))
    evaluate = evaluator(arguments)

    def note(kernels, segment, schedules, *_):
        script = with_numbers(script_of(schedules, evaluate), evaluate)
        found.append((segment, kernels._storage, script))

    def of(kernels, segment, own):
        with mock.patch.object(pipeline, "_compile_for_gpu", lambda *a: (note(kernels, *a), 0)):
            return kernels._compile(segment)[0]

    with (
        program.limits(),
        contextlib.suppress(_Found, InputError),
        mock.patch.multiple(pipeline._Kernels, of=of, _compile_for_cpu=note),
        mock.patch.object(pipeline, "make_plan", side_effect=_Found),
    ):
        pipeline.compile_fusion(fusion_of(fd), arguments, target, settings.options())
    return found, evaluate


def _edited_script(rng, number, target):
    program = _program(number)
    # A GPU's script should run on a CPU too.
    source = Gpu() if rng.random() < 0.2 else target
    kernels, evaluate = _kernels(number, rng.choice([program.calls[0], program.calls[-1]]), source)
    if not kernels:
        return []
    weights = [len(script) ** 2 for *_, script in kernels]
    ((kernel, (segment, storage, script)),) = rng.choices([*enumerate(kernels)], weights)
    if rng.random() < 0.25:
        script = script[:1]
    wanted = rng.randint(1, 6)
    for attempt in range(40):
        edited = functools.reduce(_edit, [rng] * rng.choice([1, 1, 2, 3]), script)
        try:
            with program.limits():
                guards_of(replay(edited, segment, storage, target), evaluate)
        except ScheduleError:
            if attempt or rng.random() > 0.2 or not _can_be_written(edited):
                continue
            wanted = 1
        script, wanted = edited, wanted - 1
        if not wanted:
            break
    return format_script(script, kernel).splitlines()


def _can_be_written(script):
    """As Python, in which each axis has a name before it is used."""
    for calls in launches(script):
        made = {axis for call in calls for axis in call.results}
        known = set(map(Axis, range(min([99, *(axis.number for axis in made)]))))
        for call in calls:
            if not known.issuperset(call.axes()):
                return False
            known.update(call.results)
    return True


def _edit(script, rng):
    calls, at = list(script), rng.randint(1, len(script))
    start = max(n for n in range(at) if calls[n].primitive == "plan")
    made = [axis for call in calls[start:at] for axis in call.results]
    axes = [Axis(n) for n in range(min([3, *(axis.number for axis in made)]))] + made * 2
    axes += (axis for call in calls[start:at] for axis in call.axes())
    fresh = [Axis(rng.randrange(1000, 10**6)) for _ in range(2)]
    axis, pair = rng.choice(axes or fresh), tuple(rng.choices(axes or fresh, k=2))

    def changed(name, value):
        if isinstance(value, Axis):
            return axis
        if type(value) is tuple:
            return tuple(rng.sample(value, len(value)))
        if name == "parallel":
            return rng.choice(["task", "tile", "thread_x", "thread_y", "cluster"])
        if name in ("nest", "shift", "input_bytes"):
            return rng.choice([0, 1, 2, 3, 7])
        if isinstance(value, bool):
            return not value
        return rng.choice(FACTORS) if isinstance(value, int) and name != "stage" else value

    new = [
        *[Call("split", {"axis": axis, "factor": rng.choice(FACTORS)}, tuple(fresh))] * 3,
        Call("merge", {"axes": pair}, (fresh[0],)),
        *[Call("reorder", {"axes": pair[: rng.randint(1, 2)]})] * 3,
        *[Call("parallelize", {"axis": axis, "parallel": changed("parallel", "")})] * 3,
        *[Call("vectorize", {"axis": axis, "masked": rng.random() < 0.3}, tuple(fresh))] * 2,
        Call("vectorize", {"axis": axis, "lanes": rng.choice([2, 4, 8])}, tuple(fresh)),
        *[Call("unroll", {"axis": axis, "turns": rng.choice([None, None, 2, 3])})] * 2,
        Call("in_blocks", {"axis": axis}),
        Call("move", {"axis": axis, "nest": rng.choice([0, 0, None])}),
        Call("compute_at", {"tensor": f"T{rng.randrange(12)}"}),
        Call("rfactor", {"axis": axis}),
        Call("launch", {rng.choice(["stream", "aligned", "lockstep"]): True}),
        Call(rng.choice(["drop", "defer"]), {"nest": rng.randrange(3)}),
    ]
    draw, old = rng.random(), calls[min(at, len(calls) - 1)]
    if draw < 0.45 or at == len(calls):
        calls.insert(at, rng.choice(new))
    elif draw < 0.6 and not old.results:
        del calls[at]
    elif old.arguments:
        name, value = rng.choice([*old.arguments.items()])
        calls[at] = old.changed(**{name: changed(name, value)})
    return tuple(calls)
