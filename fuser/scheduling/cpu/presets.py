"""The sizes and costs by which CPU schedules are chosen.

None depends on the number of threads, so results do not either.
"""

from __future__ import annotations

from fuser.ir.scalars import Scalar, integer
from fuser.ir.sizes import ceil_div, compute
from fuser.scheduling.accesses import NestAccesses
from fuser.scheduling.choices import at_least_one, round_up, share
from fuser.segmentation.recomputation import cost_of
from fuser.segmentation.segments import Segment

# Elements in one task of a pointwise loop, and the fewest in one chunk of a reduction.
TASK_ELEMENTS = 4096
CHUNK_ELEMENTS = 16384
# The columns of one task, where each has a loop of its own.
TASK_COLUMNS = 256
# A two-stage reduction has at most this many chunks, which bounds its partial results.
MAX_CHUNKS = 64
# A chunk of a column sum has this many rows, which repay its row of partial results, unless that
# would leave fewer chunks than this.
CHUNK_ROWS = 64
FEWEST_CHUNKS = 8
# An accumulator takes this many plain additions before they go into a compensated total.
BLOCK_STEPS = 32
# The positions of an argmax count from the start of a block of this many elements.
SEARCH_BLOCK = 1 << 30
# Up to this many rows, a column reduction reads them all side by side, in one stage, and a row
# reduction cuts long rows into chunks.
FEW_ROWS = 16
# Twice as many are worth it where that also saves passes over memory.
FEW_ROWS_IN_PASSES = 32
# A matrix of up to this many elements stays in the first cache while each column is walked.
SMALL_MATRIX = 4096
# Columns that accumulate at once, so that their accumulators stay in the first cache.
COLUMN_TILE = 2048
# Rows that run abreast, or are added to a vector of those before it goes back to memory.
ROWS_AT_ONCE = 4
# A transposed tile fits in the second cache, and both its sides are several cache lines long.
TILE_ROWS = 128
TILE_COLUMNS = 128
# Rows up to these lengths lie side by side, one in each lane: if they are not reduced, if one
# pass adds them up, and otherwise.
NARROW_ROW = 7
SHORT_SUM = 24
SHORT_ROW = 32
# From this cost, a pointwise row is transposed up to this length, to fill every lane.
HEAVY_COST = 14
HEAVY_NARROW_ROW = 20
# Rows run abreast up to this many vectors for each pass that reduces them.
BAND_VECTORS = 12
# Results larger than this would only push the inputs out of the caches.
STREAMING_BYTES = 16 << 20
# Rows this long leave few enough cache lines partly streamed, wherever they end.
STREAMING_ROW = 1024
# A loop that costs less than this waits on its accumulator, unless it has several.
LATENCY_BOUND_COST = 12
ACCUMULATORS = 4
# A loop takes several vectors a turn: a short one to hide its counting, and a long one since its
# ops wait on one another. Past this cost the compiler's time outweighs that.
COPIES = 4
LONG_COST = 100
# A pointwise kernel has one such loop, so it can afford four vectors up to here, and then two.
LONG_POINTWISE_COSTS = 400, 1200
# A contraction's tile of results takes three quarters of 32 registers, or half as many vectors
# of 16. The rest hold its operands.
REGISTER_ROWS = 6
REGISTER_VECTORS = 4
# A side of fewer vectors leaves room for more rows.
SLIM_ROWS = 8
# It takes this many terms at a time, so that a packed band stays near, and then adds up the layers.
PRODUCT_STEPS = 256
# A packed band serves this many rows of a task, or of a band's whole rows.
PRODUCT_CHUNK, ROW_CHUNK = 384, 1536
# The rows of a band that are transposed at once, and of an operand that lies across its tiles.
TRANSPOSED_ROWS, PRODUCT_BLOCK = 64, 96
# To pack an element, in multiply-adds of one lane.
COPY_COST, TRANSPOSE_COST = 8, 16
# Rough speeds of one core, in picoseconds for each element.
PICOSECONDS_PER_OP = 25
PICOSECONDS_PER_BYTE = 20
PICOSECONDS_PER_TERM = 12
SCATTER_OPS = 40


def lane_bytes(segment: Segment) -> int:
    """8 if most of the segment's work is 64 bits wide, else 4."""
    balance = 0
    for tensor in (*segment.inputs, *(op for anchor in segment.anchors for op in anchor.ops)):
        dtype = tensor.dtype.real
        if tensor.ndim and dtype.is_float:
            balance += (1 if dtype.itemsize == 8 else -1) * 4 * (1 + cost_of(tensor))
        elif tensor.ndim and dtype.is_integer:
            balance += 1 if dtype.itemsize == 8 else -1
    return 8 if balance > 0 else 4


def picoseconds(accessed: NestAccesses) -> int:
    return (1 + accessed.cost) * PICOSECONDS_PER_OP + accessed.bytes * PICOSECONDS_PER_BYTE


def copies(accessed: NestAccesses) -> int:
    return COPIES if accessed.cost < LONG_COST else 1


def pointwise_copies(accessed: NestAccesses) -> int:
    if any(tensor.dtype.is_complex for tensor in accessed.ops):
        return copies(accessed)
    return COPIES >> sum(accessed.cost >= cost for cost in LONG_POINTWISE_COSTS)


def band_widths(reducing_passes: int, has_columns: bool, lanes: int) -> tuple[int, int]:
    """The longest rows to transpose, and the longest to run abreast.

    Transposes pay for longer where more passes, or sums of columns, share them.
    """
    transposed = SHORT_SUM
    if reducing_passes == 1 and not has_columns:
        transposed = min(transposed, 2 * lanes - 1)
    return transposed, min(reducing_passes * BAND_VECTORS, BLOCK_STEPS) * lanes


def rows_in(elements: int, width: Scalar) -> Scalar:
    """How many rows hold at least that many elements."""
    return ceil_div(integer(elements), at_least_one(width))


def chunk_rows(rows: Scalar, width: Scalar, most: Scalar) -> Scalar:
    """The rows in each of at most `most` chunks of a column sum."""
    wanted = compute("minimum", ceil_div(rows, integer(FEWEST_CHUNKS)), CHUNK_ROWS)
    fewest = compute("maximum", rows_in(CHUNK_ELEMENTS, width), 2)
    return share(rows, most, compute("maximum", wanted, fewest))


def band_rows(width: Scalar) -> Scalar:
    """How many whole rows are transposed at once."""
    return compute("minimum", rows_in(4 * TILE_ROWS * TILE_COLUMNS, width), TILE_ROWS // 4)


def short_rows_in_tile(width: Scalar) -> Scalar:
    """Whole blocks of the widest transpose, of about a thousand elements in all."""
    return round_up(rows_in(TASK_ELEMENTS // 4, width), 32)
