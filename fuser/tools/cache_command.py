"""`python -m fuser cache info|clear`."""

from __future__ import annotations

import argparse
import collections
import shutil

from fuser.errors import FuserError
from fuser.runtime.building.cache import Cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["info", "clear"])


def run(arguments: argparse.Namespace) -> int:
    cache = Cache.current()
    files = cache.files()
    megabytes = sum(status.st_size for _, status in files) / 2**20
    if arguments.action == "clear":
        shutil.rmtree(cache.root, ignore_errors=True)
        if any(path.exists() for path, _ in files):
            raise FuserError(f"Cannot remove everything in {cache.root}. Check its permissions.")
        print(f"Removed {megabytes:.1f} MiB from {cache.root}")
        return 0
    counts = collections.Counter(path.relative_to(cache.root).parts[0] for path, _ in files)
    print(f"folder   {cache.root}")
    print(f"kernels  {counts['kernels']}")
    print(f"plans    {counts['plans']}")
    print(f"size     {megabytes:.1f} MiB of {cache.limit / 2**20:.1f} MiB")
    return 0
