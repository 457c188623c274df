"""Times calls in turns, in one process."""

import statistics
import time
import timeit

ROUNDS = 5
# Long enough for a library's spinning threads to stop.
_PAUSE = 0.12
_BATCH_SECONDS = 0.01
_SLOW = 0.1


def race(calls, once=()):
    """By name, the median over rounds of each warm call's best time.

    A slow call runs once in a round, or just once if `once` names it.
    """

    def best(call, number=1, repeat=1):
        time.sleep(_PAUSE)
        return min(timeit.repeat(call, number=number, repeat=repeat)) / number

    first = {name: best(call) for name, call in calls.items()}
    rounds = {name: [] for name in calls if name not in once or first[name] < _SLOW}
    for _ in range(ROUNDS):
        for name, times in rounds.items():
            number = max(1, int(_BATCH_SECONDS / first[name]))
            times.append(best(calls[name], number, 3 if first[name] < _SLOW else 1))
    return first | {name: statistics.median(times) for name, times in rounds.items()}
