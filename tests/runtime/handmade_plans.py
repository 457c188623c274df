"""Plans and kernels written by hand, so that the runtime is tested apart from the compiler."""

import hashlib

from fuser import DataType
from fuser.errors import InputError
from fuser.plan import Buffer, Instruction, Launch, Operand, Parameter, Plan, SizeCheck, Source
from fuser.runtime._native import Launcher
from fuser.runtime.building.toolchain import find_toolchain
from fuser.runtime.loading import loader

HEAVY = 10**12  # a second of work, which deserves every thread

_WRAPPER = """
#include <stdint.h>
typedef union { void *pointer; int64_t integer; double real; } fuser_argument;
int32_t kernel(const fuser_argument *a, int64_t begin, int64_t end, void *scratch) {
    %s
    return 0;
}
"""


def source(body):
    text = _WRAPPER % body
    return Source(hashlib.sha256(text.encode()).hexdigest(), text)


def buffer(number):
    return Operand("buffer", number)


def register(number):
    return Operand("register", number)


class PlanWriter:
    def __init__(self, *parameters):
        self.parameters = tuple(Parameter(*parameter) for parameter in parameters)
        self.program, self.guards, self.checks = [], [], []
        self.buffers, self.steps, self.sources = [], [], []

    def op(self, name, *operands):
        self.program.append(Instruction(name, operands))
        return len(self.program) - 1

    def int(self, value):
        return self.op("int", value)

    def add(self, *fields):
        self.buffers.append(Buffer(*fields))
        return len(self.buffers) - 1

    def argument(self, position):
        return self.add("argument", self.parameters[position].dtype, (), (), position)

    def dense(self, dtype, *shape, kind="result"):
        strides, stride = [], self.int(1)
        for size in reversed(shape):
            strides.insert(0, stride)
            stride = self.op("mul", stride, size)
        return self.add(kind, dtype, shape, tuple(strides))

    def launch(self, body, operands, tasks=None, work=0, scratch=0, when=None, failures=()):
        self.sources.append(source(body))
        when, tasks = (self.int(1) if value is None else value for value in (when, tasks))
        sizes = when, tasks, self.int(work), self.int(scratch)
        self.steps.append(
            Launch(len(self.sources) - 1, "kernel", tuple(operands), *sizes, tuple(failures))
        )

    def plan(self, *results):
        lists = self.program, self.guards, self.checks, self.buffers, self.steps
        return Plan(self.parameters, *map(tuple, lists), results, tuple(self.sources))


def linked(plan):
    variant = loader.load(plan)
    loader.link(variant, plan, find_toolchain())
    return variant


def launcher(*plans):
    def miss(inputs, place):
        raise InputError("no variant")

    result = Launcher(miss)
    for plan in plans:
        result.add(linked(plan))
    return result


def scale_plan(work=0, in_place=False, note=""):
    """x * s, for a float32 vector with any stride."""
    w = PlanWriter((DataType.Float, 1, in_place), (DataType.Double, None))
    size, stride, x = w.op("size", 0, 0), w.op("stride", 0, 0), w.argument(0)
    out, step = (x, stride) if in_place else (w.dense(DataType.Float, size), w.int(1))
    body = f"""/* {note} */
    const float *x = a[0].pointer;
    float *out = a[1].pointer;
    for (int64_t i = begin; i < end; i++)
        out[i * a[3].integer] = x[i * a[2].integer] * (float)a[4].real;
    """
    factor = w.op("float_argument", 1)
    operands = buffer(x), buffer(out), register(stride), register(step), register(factor)
    w.launch(body, operands, size, work)
    return w.plan(out)


def copy_plan(dtype):
    """A copy of a vector with any stride."""
    w = PlanWriter((dtype, 1))
    size = w.op("size", 0, 0)
    out = w.dense(dtype, size)
    body = """
    int64_t item = a[3].integer;
    for (int64_t i = begin; i < end; i++)
        __builtin_memcpy((char *)a[1].pointer + i * item,
                         (char *)a[0].pointer + i * item * a[2].integer, item);
    """
    stride, item = register(w.op("stride", 0, 0)), register(w.int(dtype.itemsize))
    w.launch(body, [buffer(w.argument(0)), buffer(out), stride, item], size)
    return w.plan(out)


def thread_ids_plan(work=HEAVY):
    """For each of n tasks, the thread that ran it. A task takes a millisecond."""
    w = PlanWriter((DataType.Bool, 1))
    size = w.op("size", 0, 0)
    out = w.dense(DataType.Int, size)
    body = """
    extern int gettid(void), usleep(unsigned);
    for (int64_t i = begin; i < end; i++) {
        usleep(1000);
        ((int64_t *)a[0].pointer)[i] = gettid();
    }
    """
    w.launch(body, [buffer(out)], size, work)
    return w.plan(out)


def empty_plan(kind="result"):
    """An untouched float32 buffer of shape (m, n). The result is its address if it is temporary."""
    w = PlanWriter((DataType.Int, None), (DataType.Int, None))
    out = w.dense(DataType.Float, w.op("int_argument", 0), w.op("int_argument", 1), kind=kind)
    if kind == "result":
        return w.plan(out)
    address = w.dense(DataType.Int)
    w.launch("*(int64_t *)a[1].pointer = a[0].integer;", [buffer(out), buffer(address)])
    return w.plan(address)


def checked_plan():
    w = PlanWriter((DataType.Float, 1), (DataType.Double, None))
    size, number = w.op("size", 0, 0), w.op("float_argument", 1)
    w.checks.append(SizeCheck(w.op("eq", size, w.int(3)), "size {} with {}", (size, number)))
    return w.plan(w.argument(0))
