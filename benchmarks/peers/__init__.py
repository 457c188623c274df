"""One module for each library, in which a function has the name of the problem it solves.

A module's `bind(case, inputs, **options)` gives a `Call`.
"""

import timeit
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np


class Call(NamedTuple):
    """A call as a user would spell it, so that no wrapper of ours is timed with it."""

    subject: Any
    arguments: Sequence[Any]
    to_numpy: Callable[[Any], np.ndarray] = np.asarray
    statement: str = "subject({arguments})"
    """An expression in `subject` and the arguments, which are named a0, a1 and so on."""

    def run(self) -> list[Any]:
        result = eval(*self._spell())
        return list(result) if isinstance(result, list | tuple) else [result]

    def timer(self) -> timeit.Timer:
        statement, names = self._spell()
        return timeit.Timer(statement, globals=names)

    def _spell(self) -> tuple[str, dict[str, Any]]:
        names = {f"a{i}": argument for i, argument in enumerate(self.arguments)}
        return self.statement.format(arguments=", ".join(names)), {"subject": self.subject, **names}
