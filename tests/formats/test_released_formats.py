"""Releases wrote the files in data/. Never write them again: users have such files.

The fixtures of snapshots and bundles are with the tests of diff-bench and export.
"""

import json
import pickle
from pathlib import Path

import numpy as np
import pickled_names
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fuser
from fuser.__main__ import main
from fuser.frontends.dsl.definition import fusion_of
from fuser.ir import reference

DATA = Path(__file__).parent / "data"


def unpickled(name, version=1):
    return pickle.loads((DATA / f"format_{version}_{name}.pickle").read_bytes())


def test_definition():
    x, total = np.arange(6, dtype=np.float32).reshape(2, 3), np.ones(2, np.float32)
    (y,) = unpickled("definition").execute([x, total, 2.0])
    assert_array_equal(y, x[:, ::2] - 0.5)
    assert_array_equal(total, [7, 25])


def test_definition_with_loops_branches_and_indexed_writes():
    x = np.array([1.0, -2, 4, 8])
    sums, differences, written = unpickled("definition", 2).execute([x, np.array([3, 0, 3]), 2])
    assert_array_equal(sums, [13, 12, 12, 8])
    assert_array_equal(differences, np.diff(x, 2))
    assert_array_equal(written, [-2, -2, -2, 28])


def test_definitions_with_schedules():
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    for fd in unpickled("schedules", 3):
        assert_array_equal(fd.manual_execute([x])[0], x.sum(1))
        assert "{7}" in fd.inspect([x]).kernels[0].schedule


def test_definitions_that_are_derivatives():
    backward, forward, saving = unpickled("gradients", 3)
    x, given = np.array([[3, 4]], np.float32), np.ones(1, np.float32)
    _, *saved = forward.execute([x])
    for found in backward.execute([x, given]), saving.execute([x, *saved, given]):
        assert_allclose(found[0], x / 5)


def test_definition_that_calls_every_op_with_its_keywords():
    fd, inputs, wanted = unpickled("every_op")
    results = reference.evaluate(fusion_of(fd), [np.array(x) for x in inputs])
    assert len(results) == len(wanted) > 130
    for result, want in zip(results, wanted, strict=True):
        assert_allclose(result.astype(complex), np.array(want, complex), rtol=1e-6, strict=True)


def test_subclass_that_keeps_values():
    fd = unpickled("subclass")
    assert fd.x is fd.fusion.inputs()[0] and len(fd.sizes) == 1
    assert_array_equal(fd.execute([np.arange(3, dtype=np.float32)])[0], [0, 3, 6])


def test_jitted_functions():
    decorated, wrapped = unpickled("jitted")
    assert decorated is pickled_names.decorated
    assert_array_equal(wrapped(np.array([1.0, 3.0])), [-1, 1])


def test_jitted_function_that_is_strict():
    decorated, strict = unpickled("jitted", 2)
    assert decorated is pickled_names.decorated
    with pytest.raises(fuser.FuserError, match="loop"):
        strict(np.ones(50))


def test_jitted_function_that_is_tuned(monkeypatch):
    monkeypatch.setenv("FUSER_TUNE_SECONDS", "0")
    decorated, tuned = unpickled("jitted", 3)
    assert decorated is pickled_names.decorated
    assert_array_equal(tuned(np.array([1.0, 3.0])), [-1, 1])
    assert len(tuned.tunings) == 1


def fields(value, path=""):
    """The path and type of all that is in a JSON value. Tensors' names are not fields."""
    if isinstance(value, list):
        return {field for item in value for field in fields(item, f"{path}[]")}
    if isinstance(value, dict) and not path.endswith(".lines"):
        return {field for key, item in value.items() for field in fields(item, f"{path}.{key}")}
    return {(path, type(value))}


def test_report_keeps_its_fields():
    with fuser.FusionDefinition() as fd:
        x, y = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1])
        fd.add_output(fd.ops.matmul(fd.ops.sum(x + y, [1], keepdim=True) * x, y))
    report = json.loads(fd.inspect([((2, 2), fuser.DataType.Float)] * 2).to_json())
    released = json.loads((DATA / "format_1_report.json").read_text())
    assert report["format"] == released["format"]
    assert fields(released) - fields(report) == set()


def test_comparison_keeps_its_fields(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main(["diff-bench", ".", "--suite", "add_alpha", "--size", "S", "--json", "out.json"])
    comparison = json.loads(Path("out.json").read_text())
    released = json.loads((DATA / "format_1_comparison.json").read_text())
    assert comparison["format"] == released["format"]
    assert fields(released) - fields(comparison) == set()
