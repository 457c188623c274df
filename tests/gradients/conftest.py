import importlib.util

if importlib.util.find_spec("torch") is None:
    # PyTorch is their oracle.
    collect_ignore = [
        "test_autograd.py",
        "test_backward_definitions.py",
        "test_grad_numpy.py",
        "test_op_derivatives.py",
    ]
