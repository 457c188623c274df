"""Jitted functions in other processes."""

import multiprocessing
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import fuser
from tests.jit.against_numpy import assert_same, random


@fuser.jit
def decorated(x):
    return np.tanh(x) * 1.25


def plain(x):
    return np.tanh(x) * 1.25


class Model:
    @fuser.jit
    def forward(self, x):
        return np.tanh(x) * 1.25


def test_pickles_by_name():
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    for function in (fuser.jit(plain), Model().forward):
        assert_same(pickle.loads(pickle.dumps(function))(random(5)), plain(random(5)))


def test_cloudpickle_takes_a_closure_by_value():
    cloudpickle = pytest.importorskip("cloudpickle")
    table = random(5)
    function = pickle.loads(cloudpickle.dumps(fuser.jit(lambda x: decorated(x) + table)))
    assert_same(function(table), plain(table) + table)


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_child_forked_from_a_warm_parent_compiles_nothing():
    x = random(300, 1000)
    decorated(x)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        before = pool.apply(fuser.stats).compilations
        assert_same(pool.apply_async(decorated, [x]).get(60), plain(x))
        assert pool.apply(fuser.stats).compilations == before


WORKERS = """
import multiprocessing, os, sys
import numpy as np
import fuser

@fuser.jit
def f(x):
    return np.exp(x) + 1

def work(barrier, queue):
    if sys.argv[2] == "affinity":
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    x = np.zeros(2**21)
    barrier.wait()
    threads = len(os.listdir("/proc/self/task"))
    assert (f(x) == 2).all()
    queue.put((fuser.stats().compilations, len(os.listdir("/proc/self/task")) - threads))

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    barrier, queue = context.Barrier(3), context.Queue()
    for _ in range(3):
        context.Process(target=work, args=(barrier, queue)).start()
    print(*map(sum, zip(*(queue.get(timeout=100) for _ in range(3)))))
"""


@pytest.mark.parametrize(("method", "limit"), [("fork", "affinity"), ("spawn", "variable")])
def test_workers_compile_once_and_keep_to_their_limit(tmp_path, method, limit):
    script = tmp_path / "workers.py"
    script.write_text(WORKERS)
    environment = {k: v for k, v in os.environ.items() if not k.endswith("_NUM_THREADS")}
    environment["FUSER_CACHE_DIR"] = str(tmp_path / "cache")
    if limit == "variable":
        environment["OMP_NUM_THREADS"] = "1"
    command = [sys.executable, script, method, limit]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    compilations, new_threads = map(int, done.stdout.split())
    assert (compilations, new_threads) == (1, 0)
