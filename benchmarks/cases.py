"""Every problem by name, and a problem at one shape."""

from typing import NamedTuple

from benchmarks.models import MODELS, Model
from benchmarks.numpy_set import NUMPY_SET, multiply_add
from benchmarks.programs import PROGRAMS, Program
from fuser.tools.workloads import WORKLOADS, Operand, Problem, Shape, Workload

MULTIPLY_ADD = Workload(
    name="multiply_add",
    title="a * b + c",
    axes="n",
    inputs=[Operand("n")] * 3,
    outputs=[Operand("n")],
    program=lambda ops, a, b, c: a * b + c,
    formula=multiply_add,
    medium=(16,),
    large=(16,),
)

PROBLEMS: dict[str, Problem | Model | Program] = {
    **WORKLOADS,
    **NUMPY_SET,
    MULTIPLY_ADD.name: MULTIPLY_ADD,
    **MODELS,
    **PROGRAMS,
}


class Case(NamedTuple):
    name: str
    shape: Shape

    @property
    def problem(self) -> Problem | Model | Program:
        return PROBLEMS[self.name]

    @property
    def key(self) -> str:
        return f"{self.name} {'x'.join(map(str, self.shape))}"

    @classmethod
    def from_key(cls, key: str) -> "Case":
        name, shape = key.split()
        return cls(name, tuple(map(int, shape.split("x"))))
