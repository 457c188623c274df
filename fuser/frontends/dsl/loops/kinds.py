"""The enums of manual scheduling. A member's name, as a string, serves as well."""

from __future__ import annotations

from enum import StrEnum

ParallelType = StrEnum(
    "ParallelType",
    "grid_x grid_y grid_z block_x block_y block_z serial unroll unswitch vectorize mma stream",
)
MemoryType = StrEnum(
    "MemoryType", {"local": "local", "shared": "shared", "global": "global", "global_": "global"}
)
LoadStoreOpType = StrEnum("LoadStoreOpType", "set load_matrix cp_async")
CacheOp = StrEnum(
    "CacheOp",
    {
        "unspecified": "unspecified",
        "all_levels": "all_levels",
        "streaming": "streaming",
        "global": "global",
        "global_": "global",
    },
)
SchedulerType = StrEnum(
    "SchedulerType",
    "none no_op pointwise reduction inner_persistent outer_persistent inner_outer_persistent "
    "transpose matmul resize expr_eval",
)
IdMappingMode = StrEnum("IdMappingMode", "exact almost_exact broadcast permissive loop")

ParallelType.__doc__ = "Who takes a loop's turns. `mma` and `stream` are refused."
MemoryType.__doc__ = "Where a tensor is kept: with a thread, with a block, or in main memory."
LoadStoreOpType.__doc__ = "How `cache_after` and `cache_before` copy. All but `set` are refused."
CacheOp.__doc__ = "A load's hint to a GPU's caches. All but `unspecified` are refused."
SchedulerType.__doc__ = "nvFuser's names for the kinds of automatic schedule."
IdMappingMode.__doc__ = "Which axes a graph of `idm.IdModel` takes to be the same."
