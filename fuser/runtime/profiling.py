"""Names a call for the profilers that are listening. Other calls never come here."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def named(name: Callable[[], str]) -> Iterator[None]:
    torch, cupy = map(sys.modules.get, ("torch", "cupy"))
    with contextlib.ExitStack() as stack:
        # Under `emit_nvtx`, torch makes an NVTX range of this too.
        if torch and torch.autograd.profiler._is_profiler_enabled:
            stack.enter_context(torch._C._profiler._RecordFunctionFast(name()))
        # Nsight's tools announce themselves by this variable.
        elif "NVTX_INJECTION64_PATH" in os.environ:
            if torch and torch.version.cuda:
                torch.cuda.nvtx.range_push(name())
                stack.callback(torch.cuda.nvtx.range_pop)
            elif cupy and cupy.cuda.nvtx.available:
                cupy.cuda.nvtx.RangePush(name())
                stack.callback(cupy.cuda.nvtx.RangePop)
        yield
