"""The DSL's loops, branches and indexed writes, run at once on NumPy arrays of whole numbers.

It shares no code with fuser, and so is the oracle for programs that have those.
"""

from collections import Counter

import numpy as np

from fuser import FusionDefinition, configure
from fuser.errors import DefinitionError, InputError
from tests.fuzz import compare
from tests.fuzz.arrays import clones
from tests.fuzz.compare import Mismatch

MOST_TURNS = 20_000


class TooLong(Exception):
    pass


class Tensor(np.ndarray):
    @property
    def at(self):
        return Part(self)


class Part:
    def __init__(self, tensor, key=None):
        self.tensor, self.key = tensor, key

    def __getitem__(self, key):
        return Part(self.tensor, key)

    def set(self, values):
        result = self.tensor.copy()
        result[self.key] = values
        return result

    def add(self, values):
        if not np.ndim(self.key if isinstance(self.key, np.ndarray) else 0):
            return self.set(self.tensor[self.key] + values)
        result = np.array(self.tensor)
        np.add.at(result, self.key, values)
        return tensor(result)


def tensor(values):
    return np.asarray(values, np.int64).view(Tensor)


class Ops:
    minimum, maximum, matmul = map(staticmethod, (np.minimum, np.maximum, np.matmul))

    def __init__(self):
        self.turns = 0

    def _count(self):
        self.turns += 1
        if self.turns > MOST_TURNS:
            raise TooLong

    def for_loop(self, start, stop, body, values, step=1, resized=()):
        for index in range(start, stop, step):
            self._count()
            values = body(index, *values)
        return values

    def while_loop(self, condition, body, values, resized=()):
        while condition(*values):
            self._count()
            values = body(*values)
        return values

    def cond(self, condition, then, otherwise):
        return then() if condition else otherwise()

    def remainder(self, a, b):
        return a % b if b else a * 0

    def sum(self, x, dims):
        return tensor(np.sum(np.asarray(x), tuple(dims)))

    def max(self, x, dims):
        return tensor(np.max(np.asarray(x), tuple(dims), initial=-(2**40)))

    def cumsum(self, x, dim):
        return tensor(np.cumsum(x, dim))

    def where(self, condition, a, b):
        return tensor(np.where(condition, a, b))

    def cast(self, x, dtype):
        return x

    def segment_set(self, x):
        return x

    def item(self, x):
        return int(x)

    def size(self, x, dim):
        return x.shape[dim]

    def full(self, shape, value, dtype):
        return tensor(np.full(shape, value))

    def iota(self, length):
        return tensor(np.arange(length))

    def cat(self, pieces, dim):
        return tensor(np.concatenate(pieces, dim))

    def pad(self, x, widths):
        return tensor(np.pad(np.asarray(x), widths))

    def permute(self, x, dims):
        return x.transpose(dims)

    def index_select(self, x, index, dim):
        return tensor(np.take(x, index, dim))


class Refused:
    """A definition whose sizes show that an index is out of range, so that every call fails."""

    def __init__(self, error):
        self.error = error

    def execute(self, inputs):
        raise InputError(str(self.error))


def define(function, declare, written):
    """`declare(fd)` gives the inputs. The first results go into those that are `written`."""
    with FusionDefinition() as fd:
        inputs = declare(fd)
        try:
            results = function(fd.ops, *inputs)
        except DefinitionError as error:
            if "is out of range" not in str(error):
                raise
            return Refused(error)
        for number, result in enumerate(results):
            fd.add_output(result, inputs[written[number]] if number < len(written) else None)
    return fd


def check(function, fd, written, inputs):
    """Raise `Mismatch` unless the definition does what the function does in NumPy."""
    given = clones(inputs)
    try:
        wanted = function(Ops(), *(tensor(x) if isinstance(x, np.ndarray) else x for x in inputs))
    except TooLong:
        return Counter()
    except IndexError as error:
        if not compare.RUNS_BAD_INDICES:
            return Counter()
        try:
            fd.execute(given)
        except InputError as refusal:
            if "range" not in str(refusal) or "program:" not in str(refusal):
                raise Mismatch(f"A wrong message: {refusal}") from None
        else:
            raise Mismatch(f"The call ran, but NumPy refuses it: {error}") from None
        _check_rest(inputs, given, written)
        return Counter(bad_index=1)
    for threads in (None, 1):
        configure(num_threads=threads)
        try:
            results = fd.execute(given := clones(inputs))
        finally:
            configure(num_threads=None)
        found = [given[position] for position in written] + results
        for number, (actual, expected) in enumerate(zip(found, wanted, strict=True)):
            if not np.array_equal(actual, expected):
                raise Mismatch(f"Wrong values: output {number} is {actual}, not {expected}.")
        _check_rest(inputs, given, written)
    return Counter(exact=len(found))


def _check_rest(inputs, given, written):
    for position in written:
        given[position][...] = inputs[position]
    for position, (before, after) in enumerate(zip(inputs, given, strict=True)):
        if isinstance(before, np.ndarray) and before.base.tobytes() != after.base.tobytes():
            raise Mismatch(f"The call wrote where it must not, in or around argument {position}.")
