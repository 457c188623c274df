import pytest

from fuser.frontends import custom


@pytest.fixture(autouse=True)
def _forget_new_ops():
    before = set(custom._ops)
    yield
    for name in set(custom._ops) - before:
        custom._ops[name].remove()
