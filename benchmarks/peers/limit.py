"""The streaming limit, answering the same requests as a library's worker."""

from benchmarks.cases import Case
from fuser.tools.streaming import Stream


class LimitWorker:
    def prepare(self, key: str, reference: str) -> None:
        case = Case.from_key(key)
        self._stream = Stream(*case.problem.bytes_moved(case.shape))

    def turn(self, seconds: float) -> float:
        return self._stream.time()

    def release(self) -> None:
        self._stream = None
