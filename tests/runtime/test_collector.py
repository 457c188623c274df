"""Tracing and compiling leave Python's cycle collector as they found it."""

import gc

import numpy as np
import pytest

import fuser
from fuser.runtime.process import collector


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


def test_what_the_program_sets_during_a_pause_stays():
    usual = gc.get_threshold()
    try:
        with collector.paused():
            assert gc.isenabled()
            gc.disable()
        assert (gc.isenabled(), gc.get_threshold()) == (False, usual)
        with collector.paused():
            gc.set_threshold(123, 4)
        assert gc.get_threshold()[:2] == (123, 4)
    finally:
        gc.enable()
        gc.set_threshold(*usual)


def test_a_child_that_is_forked_during_a_pause_collects(run_python):
    script = """
import gc, os
from fuser.runtime.process import collector
gc.set_threshold(123)
with collector.paused():
    if os.fork() == 0:
        print("child", gc.get_threshold()[0] == 123, flush=True)
        os._exit(0)
    os.wait()
    print("parent", gc.get_threshold()[0] == 123)
"""
    assert run_python(script).splitlines() == ["child True", "parent False"]
