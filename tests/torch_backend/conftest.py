import importlib.util

import pytest

if importlib.util.find_spec("torch") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    import torch
    from torch._functorch import config

    torch.compiler.reset()
    torch.manual_seed(0)
    # The check runs a graph's first call under a dispatch mode, where nothing is kept.
    check = "check_custom_op_aliasing"
    with config.patch({check: False} if hasattr(config, check) else {}):
        yield


@pytest.fixture
def evaluated():
    """For tests of what the back end builds, to which compiling would add nothing."""
    from tests.torch_backend.harness import evaluating

    with evaluating():
        yield
