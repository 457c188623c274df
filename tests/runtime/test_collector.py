"""Tracing and compiling leave Python's cycle collector as they found it."""

import gc

import numpy as np
import pytest

import fuser


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_is_left_as_it_was(cold_cache, enabled):
    try:
        gc.enable() if enabled else gc.disable()
        assert fuser.jit(lambda x: x + 1)(np.zeros(1)) == 1
        assert gc.isenabled() == enabled
        with pytest.raises(ZeroDivisionError):
            fuser.jit(lambda x: 1 // 0)(np.zeros(1))
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def test_a_child_that_is_forked_during_a_pause_collects(run_python):
    script = """
import gc, os
from fuser.runtime import collector
with collector.paused():
    if os.fork() == 0:
        print("child", gc.isenabled(), flush=True)
        os._exit(0)
    os.wait()
    print("parent", gc.isenabled())
"""
    assert run_python(script).splitlines() == ["child True", "parent False"]
