"""The sizes that GPU schedules are made from. They follow from estimates; none has been timed."""

from __future__ import annotations

WARP = 32
BLOCK = 256
# The most threads of a block on one row. Each may then have 128 registers.
ROW_THREADS = 512
# A grid's stride, taken a few times, then stays below 2^30 elements.
MAX_BLOCKS = 2**18
# The most threads that a multiprocessor holds.
RESIDENT_THREADS = 2048
# Chunks fill the device this many times over, so that a last wave that is half empty costs little.
WAVES = 2

# The widest access.
VECTOR_BYTES = 16
# A short row has this many threads, which read two sectors together, if each gets two vectors.
FEWEST_ON_ROW = 4
# Rows of fewer vectors are not worth one more to align the others.
FEWEST_TO_SHIFT = 4

# The bytes that a thread asks for before it uses any: in a pointwise kernel, and in a loop.
ELEMENT_BYTES_AHEAD = 48
LOOP_BYTES_AHEAD = 64
MOST_AHEAD = 4
# In the op table's units: the most work in a turn of a loop, with all that it takes ahead.
MOST_UNROLLED_COST = 96

# A thread takes at most this many vectors of a row that it streams or scans, while threads last,
# and at least this many of a chunk.
ROW_STEPS = 16
SCAN_STEPS = 32
CHUNK_STEPS = 8
# Threads that share a block with other rows take this many rows in turn, once the device is full.
SHORT_ROWS = 8
# Where rows are few, blocks share one that would take a thread more vectors than this.
LONG_ROW_STEPS = 16
# An accumulator takes this many plain additions before they go into a compensated total.
BLOCK_STEPS = 32

# Of the rows in shared memory: the part of one thread, and that of one block. Three such blocks
# fit a multiprocessor, so that one loads while another computes.
HELD_BY_THREAD = 256
HELD_BY_BLOCK = 64 << 10
# What a block needs besides: room for joins, and the padding between arrays.
SPARE_SHARED_BYTES = 4 << 10
# A block of a cluster takes at least this many vectors, to be worth its barriers.
FEWEST_IN_PART = 1024
# In the op table's units: a value that costs this much is kept in shared memory for later passes.
KEEP_COST = 32
# From this cost of an element in all passes, a thread takes more of a row, to save on joins.
COSTLY_ROW = 32

# Up to this many rows, one thread reduces a column.
FEW_ROWS = 16
TILE = 32
# A scan down this many rows is cut into chunks, of which each thread adds up those before its own.
LONG_COLUMN = 1024
MOST_COLUMN_CHUNKS = 512

# This many updates along the axis of a scatter go at once, unless the result has more elements
# than this for each of them.
MANY_UPDATES = 2048
ELEMENTS_PER_UPDATE = 256
