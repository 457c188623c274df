"""fuser: the DSL with dynamic sizes, or `fuser.jit` on the NumPy code as it stands."""

import functools

import fuser
from benchmarks.cases import PROBLEMS
from benchmarks.peers import Call


def bind(case, inputs, jit=False, tensors=False):
    if jit:
        return Call(_jit(case.name), inputs)
    call = Call(_define(case.name), inputs, statement="subject.execute([{arguments}])")
    if tensors:
        from benchmarks.peers.with_torch import to_numpy, to_torch

        return call._replace(arguments=[to_torch(x) for x in inputs], to_numpy=to_numpy)
    return call


@functools.cache
def _define(name):
    return PROBLEMS[name].define()


@functools.cache
def _jit(name):
    return fuser.jit(PROBLEMS[name].formula)
