import importlib.util

import pytest

if importlib.util.find_spec("torch") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    import torch

    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def evaluated():
    """For tests of what the back end builds, to which compiling would add nothing."""
    from tests.torch_backend.harness import evaluating

    with evaluating():
        yield
