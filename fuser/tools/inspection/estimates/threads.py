"""Follow some threads of a launch through its machine code, and count what they do.

Only sizes and addresses are worked out. Integers in memory are taken as 0, and other data is not
known. A branch on data goes the way that looks like the usual one.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fuser.tools.inspection.estimates.sass import WORD, Function, Instruction, Lanes, rule_for

WARP = 32
UNKNOWN = -1
# Array n is taken to lie at (n + 1) << ARRAY_BITS.
ARRAY_BITS = 44
_MOST_STEPS = 40_000
# A branch on data that skips more instructions than this is taken to skip a rare case.
_RARE_LENGTH = 64
_REGISTER = re.compile(r"U?R\d+")
_ADDRESS = re.compile(r"\[(U?R\w+)(?:\.64)?(?:\+(UR\d+))?(?:\+(-?0x\w+))?\]$")
_CONSTANT = re.compile(r"c\[0x0\]\[(0x\w+|U?RZ)\]")
_ALWAYS = {"RZ": 0, "URZ": 0, "SRZ": 0, "PT": 1, "UPT": 1}


class Array(NamedTuple):
    bytes: int
    holds_integers: bool
    # Whether it is large enough beside the others to come from memory, and not from a cache.
    streams: bool


class Threads:
    """`special` has the registers that tell the threads apart, and `constants` the parameters."""

    def __init__(
        self,
        function: Function,
        special: Mapping[str, Lanes],
        constants: Mapping[int, int],
        arrays: Sequence[Array],
        exists: Lanes,
    ) -> None:
        self._function, self._constants = function, constants
        self._registers: dict[str, Lanes] = {**special, **_ALWAYS}
        # An address that is not known counts for one more array.
        self._arrays = np.array([*arrays, Array(0, False, True)], np.int64)
        self._end = len(function.instructions)
        self._places = np.where(exists, 0, self._end)
        self._runs = np.zeros((self._end, len(exists)), np.int32)
        # The bytes of streams that each thread has asked for, and the registers that await some.
        self._asked = np.zeros(len(exists), np.int64)
        self._awaited: dict[str, Lanes] = {}
        self._squares = 0
        self._loaders = np.zeros(len(exists), bool)
        self.loaded, self.stored = (np.zeros(len(self._arrays)) for _ in range(2))
        self.streamed = self.streamed_wide = 0

    @property
    def instructions(self) -> int:
        """A warp issues each for all its lanes, as often as the busiest one needs it."""
        return int(self._runs.reshape(self._end, -1, WARP).max(2).sum()) * WARP

    @property
    def bytes_asked_at_once(self) -> float:
        """By an average thread, before it waits for any."""
        total = self.loaded @ self._arrays[:, 2]
        return float(self._squares / total * self._loaders.mean()) if total else 0.0

    def run(self) -> None:
        with np.errstate(all="ignore"):
            for _ in range(_MOST_STEPS):
                place = int(self._places.min())
                if place == self._end:
                    break
                here = self._places == place
                self._runs[place] += here
                self._places += here
                self._step(self._function.instructions[place], place, here)
        self._wait(self._asked > 0)

    def _step(self, instruction: Instruction, place: int, here: Lanes) -> None:
        guard = self._read(instruction.guard or "PT")
        active = here & (guard != 0)
        if instruction.op in ("BRA", "EXIT", "BRX", "RET"):
            return self._branch(instruction, place, active, guard)
        if not active.any():
            return None
        for name in _REGISTER.findall(" ".join(instruction.sources)) if self._awaited else ():
            if name in self._awaited:
                self._wait(active & self._awaited[name])
        if instruction.op == "DEPBAR":
            self._wait(active)
        names = list(instruction.results)
        names[1:1] = [_after(names[0], n) for n in range(1, instruction.words)] if names else []
        if instruction.op in ("LDG", "LDGSTS", "STG", "RED", "REDG", "ATOMG"):
            values = [self._access(instruction, active, names)] * len(names)
        else:
            values = self._compute(instruction, names)
        for name, value in zip(names, [*values, *[UNKNOWN] * len(names)], strict=False):
            if name not in _ALWAYS:
                value = np.where(guard == UNKNOWN, UNKNOWN, value)
                self._registers[name] = np.where(active, value, self._read(name))
        return None

    def _compute(self, instruction: Instruction, names: list[str]) -> list[Lanes]:
        op, sources = instruction.op, list(instruction.sources)
        if op == "LDC":
            return [self._constant(sources[0], n) for n in range(len(names))]
        if op == "P2R":
            bits = [n for n in range(7) if int(sources[-1], 16) >> n & 1]
            return [np.maximum(sum(self._read(f"P{n}") << n for n in bits), UNKNOWN)]
        if (rule := rule_for(instruction)) is None:
            return []
        if op == "IMAD" and {"WIDE", "HI"} & {*instruction.modifiers}:
            sources.insert(3, _after(sources[2], 1))
        given = [self._read(source) for source in sources]
        is_known = np.minimum.reduce(np.broadcast_arrays(*given)) >= 0
        results = rule(instruction.modifiers, *given)
        if op == "LOP3" and len(names) == 2:
            results = (results[0] != 0, *results)
        return [np.where(is_known, np.int64(result) & WORD, UNKNOWN) for result in results]

    def _read(self, operand: str) -> Lanes:
        if operand in self._registers:
            return self._registers[operand]
        if re.fullmatch(r"-?0x\w+", operand):
            return int(operand, 16) & WORD
        if re.fullmatch(r"-?[\d.]+(e[-+]\d+)?", operand):
            return int(np.float16(operand).view(np.uint16))
        if operand[0] in "!~-":
            value = self._read(operand[1:])
            # A negative is the complement plus 1, which may carry.
            limit = {"!": 1, "~": WORD, "-": WORD + 1}[operand[0]]
            return np.where(value == UNKNOWN, UNKNOWN, limit - value)
        return self._constant(operand, 0)

    def _constant(self, operand: str, word: int) -> int:
        if not (found := _CONSTANT.fullmatch(operand)):
            return UNKNOWN
        offset = 0 if found[1].endswith("RZ") else int(found[1], 16)
        return self._constants.get(offset + 4 * word, UNKNOWN)

    def _access(self, instruction: Instruction, active: Lanes, names: list[str]) -> Lanes:
        """Count a load or a store, and give what it loads."""
        found = [match for s in instruction.sources if (match := _ADDRESS.search(s))][-1]
        upper = np.broadcast_to(self._read(_after(found[1], 1)), active.shape)
        number = (upper + (1 << ARRAY_BITS - 33) >> ARRAY_BITS - 32) - 1
        number = np.where(number < len(self._arrays), number, -1) % len(self._arrays)
        is_load, size = instruction.op.startswith("LD"), instruction.bytes
        moved = self.loaded if is_load else self.stored
        moved += size * np.bincount(number[active], minlength=len(moved))
        _, holds_integers, streams = self._arrays[number].T
        streaming = active & (streams != 0)
        self.streamed += size * int(streaming.sum())
        self.streamed_wide += size * int(streaming.sum()) * (size == 16)
        if is_load:
            self._asked += size * streaming
            self._loaders |= streaming
            for name in names:
                self._awaited[name] = self._awaited.get(name, False) | active
        return np.where(holds_integers, 0, UNKNOWN)

    def _wait(self, waiting: Lanes) -> None:
        self._squares += int((self._asked[waiting] ** 2).sum())
        self._asked[waiting] = 0
        left = ((name, threads & ~waiting) for name, threads in self._awaited.items())
        self._awaited = {name: threads for name, threads in left if threads.any()}

    def _branch(self, instruction: Instruction, place: int, active: Lanes, guard: Lanes) -> None:
        if "DIV" in instruction.modifiers:
            return
        target, sources = self._end, instruction.sources
        if instruction.op == "BRA":
            target = self._function.labels[sources[-1].strip("`()")]
            if len(sources) > 1:
                condition = self._read(sources[0])
                active, guard = active & (condition != 0), np.minimum(guard, condition)
        if not self._is_usual(place, target):
            active = active & (guard != UNKNOWN)
        self._places[active] = target

    def _is_usual(self, place: int, target: int) -> bool:
        if target <= place or target == self._end or self._leads_to_call(target):
            return False
        return self._leads_to_call(place + 1) or target - place > _RARE_LENGTH

    def _leads_to_call(self, place: int) -> bool:
        """Slow paths and failed assertions are calls."""
        ops = (instruction.op for instruction in self._function.instructions[place : place + 32])
        return next((op for op in ops if op in ("CALL", "BRA", "EXIT", "BSYNC")), "") == "CALL"


def _after(register: str, count: int) -> str:
    found = re.fullmatch(r"(U?R)(\d+)", register)
    return f"{found[1]}{int(found[2]) + count}" if found else register
