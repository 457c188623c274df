"""Times calls in turns."""

import statistics
import time
import timeit

ROUNDS = 5
# Where NumPy takes longer than this, it is timed once.
SLOW = 0.1


def race(calls):
    """The median over rounds of each call's best time. Spinning threads get time to stop."""
    first = {}
    for name, call in calls.items():
        time.sleep(SLOW)
        first[name] = timeit.timeit(call, number=1)
    rounds = {name: [] for name in calls if name != "NumPy" or first[name] < SLOW}
    for _ in range(ROUNDS):
        for name, times in rounds.items():
            time.sleep(0.05)
            count = max(1, int(0.005 / first[name]))
            times.append(min(timeit.repeat(calls[name], number=count, repeat=3)) / count)
    return first | {name: statistics.median(times) for name, times in rounds.items()}
