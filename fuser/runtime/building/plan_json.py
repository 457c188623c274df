"""Plans as JSON. Whoever stores the text also stores the version of its format."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

from fuser import plan as plans
from fuser.dtypes import DataType
from fuser.plan import Instruction, Operand, Plan

_TYPES: dict[str, Any] = {
    name: kind for name, kind in vars(plans).items() if dataclasses.is_dataclass(kind)
} | {"DataType": DataType, "complex": complex}


def dumps(plan: Plan) -> bytes:
    return json.dumps(plan, default=_encode, separators=(",", ":")).encode()


def loads(text: bytes) -> Plan:
    plan: Plan = json.loads(text, object_hook=_decode)
    return plan


def _encode(value: Any) -> dict[str, object]:
    fields: dict[str, object]
    if isinstance(value, DataType):
        fields = {"value": value.value}
    elif isinstance(value, complex):
        fields = {"real": value.real, "imag": value.imag}
    else:
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {"type": type(value).__name__, **fields}


def _decode(fields: dict[str, Any]) -> object:
    kind = _TYPES[fields.pop("type")]
    return kind(**{name: _decode_field(name, value) for name, value in fields.items()})


def _decode_field(name: str, value: Any) -> object:
    if name == "program":
        return tuple(Instruction(op, tuple(operands)) for op, operands in value)
    if name == "operands":
        return tuple(Operand(*operand) for operand in value)
    return _with_tuples(value)


def _with_tuples(value: object) -> object:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
