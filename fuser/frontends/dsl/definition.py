"""`FusionDefinition`: records a graph inside `with`, and then runs it."""

from __future__ import annotations

import copy
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self, TypedDict, Unpack

from fuser.arguments import Argument
from fuser.errors import DefinitionError, FuserError, InputError, ScheduleError
from fuser.executable import Executable, describe
from fuser.frontends.dsl.backward import Backward, Chosen
from fuser.frontends.dsl.boundary import Boundary
from fuser.frontends.dsl.errors import ArgumentTypeError, EmptyFusionError, NoSavedInputsError
from fuser.frontends.dsl.fusion_view import FusionView
from fuser.frontends.dsl.loops.placing import directed
from fuser.frontends.dsl.module import open_definitions
from fuser.frontends.dsl.recording import attached, detached
from fuser.frontends.dsl.repro import repro_script
from fuser.frontends.dsl.scheduling.automatic import HeuristicParams
from fuser.frontends.dsl.scheduling.sched import Sched
from fuser.frontends.dsl.sources import KernelExecutor, Sources, example_source
from fuser.frontends.random_state import take_random_state
from fuser.frontends.tokens import new_token
from fuser.ir.builder import user_line
from fuser.ir.directions import Directions
from fuser.ir.nodes import Fusion
from fuser.runtime.arrays import torch_tensors
from fuser.runtime.arrays.inputs import flatten, wrong_count
from fuser.runtime.cuda.frameworks import find_place
from fuser.runtime.process import locks
from fuser.tuning.records import Tuning
from fuser.tuning.tuner import Tuner, as_seconds

# Format 2 adds the steps of loops, branches and indexed writes; 3, schedules and gradients.
_PICKLE_FORMAT = 3

Launch = Callable[..., list[Any]]


class ExecuteOptions(TypedDict, total=False):
    device: object
    save_repro_inputs: bool
    print_repro: bool
    override_user_schedule: bool
    # These tune or observe nvFuser's own compiler, and change nothing here.
    _enable_options: Sequence[str]
    _disable_options: Sequence[str]
    capture_debug_output: bool
    profile: bool


class FusionDefinition(Backward, Sources):
    """A tensor program. Record it inside `with`, or in a subclass's `definition` method."""

    def __init__(self, id: int | None = None, max_length: int | None = None) -> None:
        """The arguments are there for nvFuser scripts, and have no effect."""
        super().__init__()
        self._executable: Executable | None = None
        self._launch: Launch | None = None
        # Those with the automatic schedule, and with plain loops.
        self._others: dict[bool, Executable] = {}
        self._has_run_schedule = False
        self._recording.owner = weakref.ref(self)
        self._saved_inputs: tuple[Argument, ...] | None = None
        self._token = new_token("definition", self)

    def __enter__(self) -> Self:
        if self._recording.steps:
            # More of the graph must be traced anew.
            self._token = new_token("definition", self)
        self._recording.is_open = True
        open_definitions.set((*open_definitions.get(), self.ops))
        self._executable = self._launch = None
        self._others = {}
        return self

    def __exit__(self, *exception: object) -> None:
        self._recording.is_open = False
        open_definitions.set(tuple(ops for ops in open_definitions.get() if ops is not self.ops))

    def definition(self) -> None:
        """A subclass may record its graph here. It is called when the graph is first needed."""

    def schedule(self) -> None:
        """A subclass may schedule its graph here. It is called once, after `definition`."""

    @property
    def sched(self) -> Sched:
        """The calls that schedule this definition. They come after its math."""
        self._define()
        return Sched(self.ops)

    def execute(self, inputs: Sequence[Any], **options: Unpack[ExecuteOptions]) -> list[Any]:
        """Run on arrays, tensors and numbers, in the order that the inputs were defined."""
        launch = self._launch
        if launch is None or options:
            return _execute_slowly(self, inputs, options)
        return launch(inputs)

    def _execute_slowly(self, inputs: Sequence[Any], options: ExecuteOptions) -> list[Any]:
        for name in options:
            if name not in ExecuteOptions.__optional_keys__:
                raise TypeError(f"execute() got an unexpected keyword argument {name!r}")
        launch = self._launch or executable_of(self).launch
        is_overridden = options.get("override_user_schedule") and self._recording.has_schedule
        if is_overridden:
            launch = self._without_schedule(is_plain=False).launch
        if options.get("save_repro_inputs"):
            self._saved_inputs = describe(inputs)
        if options.get("print_repro"):
            print(self.repro_script_for(inputs))
        if self._recording.builder.random_draws:
            # The op draws when it runs.
            flat = flatten(inputs)
            gives_tensors = options.get("device") or any(map(torch_tensors.is_tensor, flat))
            if gives_tensors and torch_tensors.is_traced(flat):
                return _as_op(self._token, inputs, options.get("device"))
            inputs = with_random_state(self, inputs, device=options.get("device"))
        elif self._executable is not None and not is_overridden:
            self._launch = launch
        return launch(inputs, options.get("device"))

    def _without_schedule(self, is_plain: bool) -> Executable:
        with locks.exclusive(self._recording):
            if is_plain not in self._others or self._recording.is_open:
                fusion, orders = self._finish(), executable_of(self).fusion.results
                pairs = zip(fusion.results, orders, strict=True)
                results = tuple(replace(a, stride_order=b.stride_order) for a, b in pairs)
                directions = Directions(is_plain=True) if is_plain else None
                fusion = replace(fusion, results=results, directions=directions)
                self._others[is_plain] = Executable(fusion)
            return self._others[is_plain]

    def _manual(self, heuristic_params: HeuristicParams | None = None) -> Executable:
        if heuristic_params is not None and not isinstance(heuristic_params, HeuristicParams):
            raise ArgumentTypeError(f"{user_line()}: pass what fd.sched.compute_heuristics gave.")
        executable = executable_of(self)
        is_automatic = any(step.name == "sched.automatic" for step in self._recording.steps)
        if heuristic_params or not (executable.fusion.directions or is_automatic):
            return self._without_schedule(is_plain=heuristic_params is None)
        return executable

    def manual_execute(
        self, inputs: Sequence[Any], heuristic_params: HeuristicParams | None = None
    ) -> list[Any]:
        """Run as scheduled. With no schedule at all, that is on one thread."""
        return self._manual(heuristic_params).launch(with_random_state(self, inputs))

    def manual_validate(
        self, inputs: Sequence[Any], reference_outputs: Sequence[Any] | None = None
    ) -> list[Any]:
        """Like `validate`, but it runs as `manual_execute` does."""
        from fuser.frontends.dsl.validation import validate

        executable = self._manual()
        flat = with_random_state(self, inputs)
        return validate(executable.fusion, flat, reference_outputs, executable.launch)

    @property
    def ke(self) -> KernelExecutor:
        """`ke.is_compiled()` says whether `manual_execute` has a variant loaded."""
        return KernelExecutor(lambda: bool(self._manual().variants))

    def tune(
        self, inputs: Sequence[Any], seconds: float | None = None, device: object = None
    ) -> Tuning:
        """Search for quicker schedules, which `execute` then uses for inputs of about these sizes.

        An outcome that is in the cache needs no search. The inputs stay as they are.
        """
        seconds = as_seconds(seconds)
        current = executable_of(self)
        if self._recording.is_open:
            raise DefinitionError(f"{user_line()}: call tune after the `with` block.")
        if current.fusion.directions:
            raise ScheduleError(f"{user_line()}: a fusion with its own schedule cannot be tuned.")
        # A new one, since the variants that are loaded would go on serving.
        tuned = _new_executable(self, current.tuner or Tuner(share=0.0))
        tuning = tuned.tune(with_random_state(self, inputs, draw=False), device, seconds)
        self._executable, self._launch = tuned, None
        return tuning

    def validate(
        self,
        inputs: Sequence[Any],
        reference_outputs: Sequence[Any] | None = None,
        device: object = None,
        **options: Any,
    ) -> list[Any]:
        """Execute, and raise unless the outputs match. By default NumPy works out references."""
        from fuser.frontends.dsl.validation import validate

        executable = executable_of(self)
        if options.get("save_repro_inputs"):
            self._saved_inputs = describe(inputs)
        return validate(
            executable.fusion,
            with_random_state(self, inputs, device=device),
            reference_outputs,
            lambda flat: executable.launch(flat, device),
        )

    def backward(self, wrt: Chosen = None) -> FusionDefinition:
        """From the inputs and a gradient for each floating output, to the gradients of `wrt`.

        Those are inputs or their positions, and by default all the floating tensors.
        """
        with _unscheduled(self) as derived:
            derived.become_backward(self._positions("backward", wrt))
        return derived

    def vjp(self, wrt: Chosen = None) -> tuple[FusionDefinition, FusionDefinition]:
        """A forward that gives saved tensors after its outputs, and its backward.

        That takes the inputs, the saved tensors and the outputs' gradients.
        """
        with _unscheduled(self) as forward, _unscheduled(self) as backward:
            forward.add_saved_outputs(positions := self._positions("vjp", wrt))
            backward.become_backward(positions, saved=True)
        return forward, backward

    @property
    def fusion(self) -> FusionView:
        """A view of the graph, with `inputs()`, `outputs()`, `vals()` and `print_math()`."""
        self._define()
        is_as_written = self._executable and not self._recording.has_schedule
        return FusionView(
            fusion_of(self) if is_as_written else self._finish(),
            self._recording,
            lambda: example_source(executable_of(self)),
            lambda inputs: with_random_state(self, inputs, draw=False),
        )

    def _current(self) -> Executable:
        return executable_of(self)

    def _plain_copy(self) -> FusionDefinition:
        """It does not grow with this one, and it pickles even if a subclass does not."""
        plain = FusionDefinition.__new__(FusionDefinition)
        plain.__setstate__(FusionDefinition.__getstate__(self) | {"extra": {}})
        return plain

    def _executable_and(self, inputs: Sequence[Any] | None) -> tuple[Executable, list[Any]]:
        executable = executable_of(self)
        return executable, [] if inputs is None else with_random_state(self, inputs, draw=False)

    def fusion_ir(self) -> str:
        """The IR as it was recorded, one op a line."""
        return self.fusion.print_math()

    def __repr__(self) -> str:
        """The source of a function, `nvfuser_fusion(fd)`, that records the same graph."""
        self._define()
        return self._recording.source()

    def repro_script_for(self, inputs: Sequence[Any] | None = None) -> str:
        """A script that rebuilds the graph and runs it on random inputs laid out like these."""
        return repro_script(repr(self), None if inputs is None else describe(inputs))

    def last_repro_script(self) -> str:
        """`repro_script_for` the last call that had `save_repro_inputs=True`."""
        if self._saved_inputs is None:
            raise NoSavedInputsError("No call has used execute(inputs, save_repro_inputs=True).")
        return repro_script(repr(self), self._saved_inputs)

    def _define(self) -> None:
        kind = type(self)
        defines = kind.definition is not FusionDefinition.definition
        schedules = kind.schedule is not FusionDefinition.schedule and not self._has_run_schedule
        if not defines and not schedules:
            return
        with locks.exclusive(self._recording):
            if self._recording.is_open:
                return
            if defines and not self._recording.steps:
                self._record_with(self.definition)
            if schedules and self._recording.steps and not self._has_run_schedule:
                self._record_with(self.schedule)
                self._has_run_schedule = True

    def _record_with(self, method: Callable[[], None]) -> None:
        before = FusionDefinition.__getstate__(self) if self._recording.steps else None
        try:
            with self:
                method()
        except BaseException:
            # Half a graph or half a schedule must not run on the next call.
            if before:
                FusionDefinition.__setstate__(self, before)
            else:
                Boundary.__init__(self)
                self._recording.owner = weakref.ref(self)
            raise

    def __getstate__(self) -> dict[str, Any]:
        ours, recording = vars(FusionDefinition()), self._recording
        extra = {name: detached(value) for name, value in vars(self).items() if name not in ours}
        return {
            "format": _PICKLE_FORMAT,
            "steps": recording.to_data(),
            "extra": extra,
            "scripts": recording.scripts,
            "has_run_schedule": self._has_run_schedule,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("format") not in range(1, _PICKLE_FORMAT + 1):
            raise FuserError(
                f"This FusionDefinition was pickled in format {state.get('format')}, "
                f"and this version of fuser reads formats up to {_PICKLE_FORMAT}."
            )
        FusionDefinition.__init__(self)
        with self:
            values = self._recording.replay(self, state["steps"])
        self._recording.scripts = copy.deepcopy(state.get("scripts", {}))
        self._has_run_schedule = state.get("has_run_schedule", False)
        vars(self).update(attached(state["extra"], values))


def _as_op(token: str, inputs: Sequence[Any], device: object) -> list[Any]:
    from fuser.frontends.dsl import torch_program  # it imports torch

    return torch_program.execute(token, inputs, device)


def _under_dynamo(token: str, inputs: Sequence[Any], device: object) -> Any:
    from fuser.frontends.dsl import torch_program

    return torch_program.under_dynamo(token, inputs, device)


def _execute_slowly(
    fd: FusionDefinition, inputs: Sequence[Any], options: ExecuteOptions
) -> list[Any]:
    """Dynamo traces the next function in its place. It loses `self` if a method says that."""
    return fd._execute_slowly(inputs, options)


def _trace_slowly(fd: FusionDefinition, inputs: Sequence[Any], options: ExecuteOptions) -> Any:
    return _under_dynamo(fd._token, inputs, options.get("device"))


_execute_slowly._torchdynamo_inline = _trace_slowly  # type: ignore[attr-defined]


def _unscheduled(fd: FusionDefinition) -> FusionDefinition:
    """A plain definition with the same math."""
    fd._define()
    steps = [step for step in fd._recording.to_data() if not step[0].startswith("sched.")]
    with FusionDefinition() as plain:
        plain._recording.replay(plain, steps)
    return plain


def fusion_of(fd: FusionDefinition) -> Fusion:
    """The IR of what has been recorded."""
    fd._define()
    if fd._executable is not None:
        return fd._executable.fusion
    fusion, recording = fd._finish(), fd._recording
    if recording.tensors.is_touched:
        fusion = directed(fusion, recording.tensors)
    scripts = {n: tuple(itertools.chain(*launches)) for n, launches in recording.scripts.items()}
    if scripts and fusion.directions:
        place = next(iter(scripts.values()))[0].place
        raise ScheduleError(f"{place}a fusion is scheduled by tensors or by kernels, but not both.")
    return replace(fusion, directions=Directions(scripts=scripts)) if scripts else fusion


def executable_of(fd: FusionDefinition) -> Executable:
    with locks.exclusive(fd._recording):
        if fd._executable is not None:
            return fd._executable
        executable = _new_executable(fd)
        if not fd._recording.is_open:
            fd._executable = executable
        return executable


def _new_executable(fd: FusionDefinition, tuner: Tuner | None = None) -> Executable:
    fusion, recording = fusion_of(fd), fd._recording
    if not fusion.results and not fusion.writes:
        raise EmptyFusionError(f"{user_line()}: the fusion has no output. Call add_output.")
    visible = len(fusion.inputs) - 2 * bool(recording.builder.random_draws)
    executable = Executable(
        fusion, lambda arguments: repro_script(recording.source(), arguments[:visible]), tuner=tuner
    )
    executable.launcher.under_dynamo = functools.partial(_under_dynamo, fd._token)
    executable.as_op = functools.partial(_as_op, fd._token)
    return executable


def with_random_state(
    fd: FusionDefinition, inputs: Sequence[Any], draw: bool = True, device: object = None
) -> list[Any]:
    """The inputs of the IR: the user's, flattened, and then the random state if it takes one.

    Without `draw` the state is zeros, and no stream advances.
    """
    builder, flat = fd._recording.builder, flatten(inputs)
    if not builder.random_draws:
        return flat
    if len(flat) != len(builder.inputs):
        raise InputError(wrong_count(len(builder.inputs), len(flat)))
    state = take_random_state(builder.random_draws, find_place(flat, device)) if draw else (0, 0)
    return [*flat, *state]
