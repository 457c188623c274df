"""Where values are bound, and that binding them never changes what a routine computes."""

import random

import numpy as np
import pytest
from machines import HOST, Call, at, index, load, routine, size

from fuser.codegen.placement import place
from fuser.dtypes import DataType
from fuser.errors import InternalError
from fuser.graphs import postorder
from fuser.kernel.expressions import Const, Element, Load, Memory, Prim, Space, Symbol, Variable
from fuser.kernel.primitives import add, const, convert, lt, mul, prim, sub
from fuser.kernel.statements import Assign, Declare, If, Let, Loop, Runs, Store

Int, Float = DataType.Int, DataType.Float
SOURCE, TARGET = Memory("source", Float), Memory("target", Float, written=True)
SCALE, N, ROW, COLUMN = Symbol(Float, 1, "scale"), size("n"), size("i"), size("j")


def loop(symbol, *body, stop=N):
    return Loop(symbol, index(0), stop, index(1), body)


def placed(*body):
    return place(routine("f", [SOURCE, TARGET, SCALE, N], body)).body


def paths(body, wanted, path=()):
    """For each evaluation of the primitive `wanted`, or of a load, the blocks around it."""
    found = []
    for statement in body:
        match statement:
            case Loop():
                found += paths(statement.body, wanted, (*path, statement.index.name))
            case If():
                found += paths(statement.then, wanted, (*path, "if"))
            case Let() | Store():
                for node in postorder([statement.value], lambda value: value.children):
                    if getattr(node, "op", type(node).__name__) == wanted:
                        found.append(path)
    return found


def test_each_value_goes_to_the_outermost_block_that_can_hold_it():
    offset = add(mul(ROW, N), COLUMN)
    value = mul(prim("abs", load(SOURCE, offset)), prim("sqrt", SCALE))
    body = placed(loop(ROW, loop(COLUMN, Store(at(TARGET, offset), value))))
    assert paths(body, "sqrt") == [()]
    assert paths(body, "mul") == [("i",), ("i", "j")]
    assert paths(body, "add") == [("i", "j")]


def test_a_value_that_is_used_once_gets_no_name():
    store = Store(at(TARGET, index(0)), add(mul(SCALE, 2), load(SOURCE, N)))
    assert placed(store) == (store,)


def test_a_load_stays_within_its_loops():
    value = load(SOURCE, index(0), within=(ROW,))
    body = placed(loop(ROW, loop(COLUMN, Store(at(TARGET, COLUMN), value))))
    assert paths(body, "Load") == [("i",)]


def test_loads_checks_and_costly_values_leave_a_loop_but_not_a_branch():
    checked = prim("check_index", convert(N, Int), const(9, Int), lt(N, 5), dtype=Int, detail=1)
    value = add(add(load(SOURCE, checked), prim("sqrt", SCALE)), prim("abs", SCALE))
    body = placed(loop(ROW, If(lt(ROW, 3), (loop(COLUMN, Store(at(TARGET, COLUMN), value)),))))
    for kind in ("Load", "sqrt", "check_index"):
        assert paths(body, kind) == [("i", "if")]
    assert paths(body, "abs") == [()]


def test_sibling_loops_over_one_index_share_only_what_is_invariant():
    value = mul(load(SOURCE, ROW), prim("sqrt", SCALE))
    store = Store(at(TARGET, ROW), mul(value, value))
    body = placed(loop(ROW, store), Loop(ROW, None, add(N, 1), index(1), (store,)))
    assert paths(body, "Load") == [("i",), ("i",)]
    assert paths(body, "sqrt") == [()]


def test_a_symbol_out_of_scope_is_an_internal_error():
    with pytest.raises(InternalError, match="outside its scope"):
        placed(loop(ROW), Store(at(TARGET, ROW), SCALE))


def test_a_long_chain_needs_no_recursion():
    value, expected = SCALE, np.float32(1)
    for step in range(3000):
        value, expected = sub(step, value), np.float32(step) - expected
    result = np.zeros(1, np.float32)
    chain = routine("chain", [TARGET, SCALE], [Store(at(TARGET, index(0)), value)])
    HOST.run([chain], [Call("chain", [result, 1.0])])
    assert result[0] == expected


class Program:
    """Random statements that keep reusing the same values, over state that keeps changing."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.row = Memory("row", Int, Space.SCRATCH, written=True)
        self.sums = Memory("sums", Int, written=True, volatile=True)
        self.array = Variable(Int, 1, "array", 4)
        self.variables = [Variable(Int, 1, "a"), Variable(Int, 1, "a")]
        self.indices = [size("i"), size("i"), size("i"), size("j")]
        start = [Declare(v, const(k + 1, Int)) for k, v in enumerate([self.array, *self.variables])]
        start += [Store(at(self.row, index(k)), const(k, Int)) for k in range(4)]
        pool = [*self.variables, *(load(m, index(1)) for m in (self.row, self.sums))]
        ends = [*self.variables, *(Element(Int, 1, self.array, index(k)) for k in range(4))]
        ends += [load(self.row, index(k)) for k in range(4)]
        report = [Store(at(self.sums, index(4 + k)), value) for k, value in enumerate(ends)]
        self.body = (*start, *self.block(pool, self.indices, 6), *report)

    def value(self, pool):
        choice = self.random.choice
        a, b = choice(pool), choice(pool)
        makers = [
            lambda: a,
            lambda: add(mul(a, 3), b),
            lambda: prim("xor", a, add(b, 1)),
            lambda: load(choice([self.row, self.sums]), self.place(pool)),
            lambda: Element(Int, 1, self.array, self.place(pool)),
        ]
        pool.append(choice(makers)())
        return pool[-1]

    def place(self, pool):
        return convert(prim("and", self.random.choice(pool), 3), DataType.Index)

    def block(self, pool, free, length=3):
        pool, body, choice = list(pool), [], self.random.choice
        for kind in self.random.choices(range(6 if len(free) > 2 else 3), k=length):
            symbol = choice(free)
            rest, inner = [s for s in free if s is not symbol], [*pool, convert(symbol, Int)]
            if kind == 0:
                targets = [*self.variables, Element(Int, 1, self.array, self.place(pool))]
                self.random.shuffle(targets)
                body.append(Assign(tuple(targets), tuple(self.value(pool) for _ in targets)))
            elif kind == 1:
                for memory in self.random.choices([self.row, self.sums], k=2):
                    body.append(Store(at(memory, self.place(pool)), self.value(pool)))
            elif kind == 2:
                body.append(Let(Symbol(Int, 1, "a"), self.value(pool)))
                pool.append(body[-1].symbol)
            elif kind == 3:
                branches = self.block(pool, rest), self.block(pool, rest, choice([0, 1]))
                body.append(If(lt(self.value(pool), self.value(pool)), *branches))
            elif kind == 4:
                end = size("end")
                runs = (Let(end, add(symbol, 2)), *self.block(inner, rest))
                body.append(Runs(symbol, index(0), self.place(pool), end, runs))
            else:
                main = self.block(inner, rest)
                body.append(Loop(symbol, index(0), self.place(pool), index(2), main, reach=2))
                body += self.block(pool, rest, 1)
                tail = self.block(inner, rest, 2)
                body.append(
                    Loop(symbol, None, index(3), index(3), tail, once=choice([True, False]))
                )
        return tuple(body)


def evaluate(value, state):
    match value:
        case Const():
            return value.value
        case Element():
            return state[value.array][evaluate(value.index, state)]
        case Load():
            return state[value.address.memory][evaluate(value.address.offset, state)]
        case Prim():
            a, b = (evaluate(operand, state) for operand in (value.operands * 2)[:2])
            results = {"add": a + b, "mul": a * b, "xor": a ^ b, "and": a & b, "lt": a < b}
            return (results.get(value.op, a) + 2**63) % 2**64 - 2**63
    return state[value]


def interpret(body, state):
    """The meaning of statements whose values are evaluated afresh at each use."""

    def set_all(writes):
        for holder, key, value in [(h, k, evaluate(v, state)) for h, k, v in writes]:
            holder[key] = value

    stores = []
    for s in (*body, None):
        if isinstance(s, Store):
            stores.append((state[s.address.memory], evaluate(s.address.offset, state), s.value))
            continue
        set_all(stores)
        stores = []
        match s:
            case Let():
                state[s.symbol] = evaluate(s.value, state)
            case Declare():
                state[s.variable] = [s.value.value] * 4 if s.variable.length else s.value.value
            case Assign():
                places = [
                    (state[t.array], evaluate(t.index, state)) if t.children else (state, t)
                    for t in s.targets
                ]
                set_all((*p, value) for p, value in zip(places, s.values, strict=True))
            case If():
                interpret(s.then if evaluate(s.condition, state) else s.otherwise, state)
            case Loop() | Runs():
                stop = evaluate(s.stop, state)
                if s.start is not None:
                    state[s.index] = evaluate(s.start, state)
                while state[s.index] + getattr(s, "reach", 1) <= stop:
                    interpret(s.body, state)
                    is_loop = isinstance(s, Loop)
                    state[s.index] = state[s.index] + s.step.value if is_loop else state[s.end]


def test_random_routines_compute_what_their_statements_mean():
    routines, calls, expected = [], [], []
    for seed in range(25):
        program = Program(seed)
        state = {program.row: [0] * 4, program.sums: list(range(5, 19))}
        calls.append(Call(f"f{seed}", [np.array(state[program.sums])], scratch=32))
        scratch = ((program.row, index(0)),)
        routines.append(routine(f"f{seed}", [program.sums], program.body, scratch=scratch))
        interpret(program.body, state)
        expected.append(state[program.sums])
    HOST.run(routines, calls)
    assert [call.arguments[0].tolist() for call in calls] == expected
