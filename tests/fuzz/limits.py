"""Lowers the sizes from which schedules change, so that small arrays reach what huge ones do."""

import contextlib
from unittest import mock

from fuser.lowering import flows, index_width
from fuser.runtime import _native
from fuser.scheduling import loops
from fuser.scheduling.cpu import presets
from fuser.scheduling.gpu import presets as gpu
from fuser.segmentation import groups, products
from fuser.sequencing import policy

_LOW = {
    presets: {
        "STREAMING_BYTES": 64,
        "TASK_ELEMENTS": 256,
        "CHUNK_ELEMENTS": 64,
        "COLUMN_TILE": 32,
        "TASK_COLUMNS": 32,
        "SMALL_MATRIX": 64,
        "FEW_ROWS_IN_PASSES": 4,
        "SEARCH_BLOCK": 32,
        "TILE_ROWS": 8,
        "TILE_COLUMNS": 32,
        "PRODUCT_STEPS": 24,
        "PRODUCT_CHUNK": 36,
        "ROW_CHUNK": 48,
        "PRODUCT_BLOCK": 18,
        "TRANSPOSED_ROWS": 16,
        "PICOSECONDS_PER_TERM": 12_000,
        # Work that seems this slow is shared among threads.
        "PICOSECONDS_PER_OP": 25_000,
    },
    gpu: {
        "MAX_BLOCKS": 5,
        "BLOCK": 32,
        "ROW_THREADS": 64,
        "CHUNK_STEPS": 1,
        "ROW_STEPS": 2,
        "SCAN_STEPS": 2,
        "BLOCK_STEPS": 2,
        "LONG_ROW_STEPS": 0,
        "FEWEST_TO_SHIFT": 1,
        "HELD_BY_BLOCK": 1024,
        "FEWEST_IN_PART": 4,
        "KEEP_COST": 9,
        "LONG_COLUMN": 8,
        "MANY_UPDATES": 3,
    },
    groups: {"MAX_LONE_ROW": 8, "LONG_ROW": 64},
    products: {"_FEWEST_ROWS": 4, "_FEWEST_IN_BAND": 4},
    loops: {"_PICOSECONDS_PER_OP": 250_000},
    policy: {"_SMALL": 6, "_SMALL_ON_GPU": 6, "_MODEST": 12, "_SMALL_PRODUCT": 40},
    flows: {"_TURNS_OF_RUN": 19},
    index_width: {"LIMIT": 64},
}


@contextlib.contextmanager
def low_limits():
    with contextlib.ExitStack() as stack:
        for module, limits in _LOW.items():
            stack.enter_context(mock.patch.multiple(module, **limits))
        stack.callback(_native.assume_cache, _native.assume_cache(8))
        yield
