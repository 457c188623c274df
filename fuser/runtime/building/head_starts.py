"""Starts the C compiler on a call's routines while Python is still writing the rest of the plan."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from fuser.errors import ToolchainError
from fuser.plan import Source
from fuser.runtime.building import backlog, kernels
from fuser.runtime.building.toolchain import Toolchain

if TYPE_CHECKING:
    from fuser.runtime.building.compiler import Build


class HeadStarts(contextlib.ExitStack):
    """The pipeline's `Compiler`. A build that fails is dropped, and `kernels.load` finds out why.

    On exit, builds that nobody has taken are stopped.
    """

    def __init__(self, toolchain: Toolchain) -> None:
        super().__init__()
        self._toolchain = toolchain
        self._builds: list[Build] = []
        self._unnamed: tuple[Source, Build] | None = None
        self._named: dict[str, tuple[Source, Build]] = {}

    def is_idle(self) -> bool:
        # Python needs a core too.
        return self._free_cores() > 1 and backlog.has_room()

    def start(self, part: Source) -> None:
        from fuser.runtime.building.compiler import start_library

        with contextlib.suppress(ToolchainError):
            build = start_library(part, self._toolchain, self._free_cores())
            self.callback(build.close)
            self._builds.append(build)
            self._unnamed = part, build

    def name(self, whole: Source) -> None:
        started, self._unnamed = self._unnamed, None
        if started and (whole.key in self._named or kernels.is_built(whole, self._toolchain)):
            started[1].close()
        elif started:
            self._named[whole.key] = started

    def take(self, whole: Source) -> kernels.Parts:
        if whole.key in self._named:
            part, build = self._named.pop(whole.key)
            with contextlib.suppress(ToolchainError):
                if isinstance(binary := build.finish(), bytes):
                    return {whole.function_names - part.function_names: binary}
        return {}

    def _free_cores(self) -> int:
        return kernels.most_compilers() - sum(build.running() for build in self._builds)
