import numpy as np
import pytest
from handmade_plans import PlanWriter, copy_plan, empty_plan, launcher, scale_plan

import fuser
from fuser import DataType
from fuser.errors import InputError
from fuser.runtime import _native
from fuser.runtime.arrays import torch_tensors

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True, params=["exchange API", "capsules"])
def protocol(request, monkeypatch):
    if request.param == "capsules":
        monkeypatch.delattr(torch.Tensor, "__dlpack_c_exchange_api__", raising=False)
        monkeypatch.delattr(torch._C._dynamo.guards, "_empty_strided_cpu", raising=False)
    torch_tensors._bind.__wrapped__()
    yield
    monkeypatch.undo()
    torch_tensors._bind.__wrapped__()


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize("size", [0, 9, 200_000])
def test_every_dtype(size):
    for name in _native.DTYPES:
        x = torch.arange(size).to(getattr(torch, name))[1::2]
        (out,) = launcher(copy_plan(DataType(name)))([x])
        assert (out.dtype, out._base) == (x.dtype, None)
        # Some versions of torch cast what overflows a float8 to NaN.
        torch.testing.assert_close(out, x, rtol=0, atol=0, equal_nan=True)


def test_kinds_of_tensor():
    launch, x = launcher(scale_plan()), torch.arange(6.0)
    kinds = [
        torch.nn.Parameter(x),
        x.clone().requires_grad_() + 1,
        x.as_subclass(Subclass),
        x[2].expand(4),
        torch._neg_view(x),
        torch.complex(x, x).conj().imag,
        torch._efficientzerotensor(3),
    ]
    for tensor in kinds:
        (out,) = launch([tensor, 2])
        assert out.tolist() == (tensor.clone() * 2).tolist()
        assert not out.requires_grad


def test_conjugate():
    x = torch.tensor([1 + 2j]).conj()
    assert launcher(copy_plan(DataType.ComplexFloat))([x])[0].tolist() == [1 - 2j]


@pytest.mark.filterwarnings("ignore")
def test_tensors_without_cpu_data():
    launch, x = launcher(scale_plan()), torch.ones(3)
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(3)
    for tensor in (x.to("meta"), x.to_sparse(), fake, torch.nested.nested_tensor([x])):
        with pytest.raises(InputError, match="Argument 0 is"):
            launch([tensor, 2])
    with pytest.raises(InputError, match="Argument 0 is"):
        torch.vmap(lambda row: launch([row, 2])[0])(torch.ones(2, 3))


def test_write_is_seen_by_autograd():
    launch, x = launcher(scale_plan(in_place=True)), torch.ones(3)
    loss = (torch.ones(3, requires_grad=True) * x).sum()
    assert launch([x, 2])[0] is x
    assert x.tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert launch([torch.ones(1), 2])[0].tolist() == [2]
    with pytest.raises(InputError, match="lazily negated"):
        launch([torch._neg_view(x), 2])


@pytest.mark.parametrize(("stride", "expected"), [(2, [3, 5]), (-2, [3, 1])])
def test_view(stride, expected):
    w = PlanWriter((DataType.Float, 1))
    view = w.add("view", DataType.Float, (w.int(2),), (w.int(stride),), w.argument(0), w.int(2))
    x = torch.arange(8.0)
    (out,) = launcher(w.plan(view))([x[1:]])
    assert out.tolist() == expected
    assert (out.data_ptr() == x[3].data_ptr()) == (stride > 0)


def test_device_chooses_torch_only_without_tensors():
    launch = launcher(empty_plan())
    assert isinstance(launch([2, 3])[0], np.ndarray)
    assert launch([2, 3], device="cpu")[0].shape == torch.Size([2, 3])
    assert isinstance(launch([2, 3], torch.device("cpu"))[0], torch.Tensor)
    assert isinstance(launcher(scale_plan())([np.ones(2, "f4"), 1], "cpu")[0], np.ndarray)
    with pytest.raises(InputError, match="only on 'cpu'"):
        launch([2, 3], "mps")


def test_mixing_is_refused():
    with pytest.raises(InputError, match="Argument 1 is a torch tensor"):
        launcher()([np.ones(2), torch.ones(2)])


def test_large_result_returns_to_the_pool_after_its_last_view():
    launch = launcher(empty_plan())
    fuser.empty_pool()
    row = launch([1024, 512], "cpu")[0][0]
    assert row.data_ptr() % 64 == 0
    assert fuser.stats().pooled_bytes == 0
    del row
    assert fuser.stats().pooled_bytes == 2**21
    with pytest.raises(MemoryError):
        launch([2**25, 2**25], "cpu")
