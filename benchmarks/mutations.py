"""Bugs to plant in the compiler: a file, a text that it holds once, and what replaces that."""
# ruff: noqa: E501

_C, _LOWER, _SCHEDULE = "fuser/codegen_templates/c/", "fuser/lowering/", "fuser/scheduling/"

# fmt: off
MUTATIONS = {
    # Templates
    "tail_lane": (_C + "store_first.j2", "*p = {{ v }}[0];", "*p = {{ v }}[1];"),
    "tail_piece": (_C + "store_first.j2", "p += {{ piece }};", "p += {{ [piece, 2] | min }};"),
    "gathered_lane": (_C + "load_lanes.j2", "k < {{ lanes }};", "k < {{ lanes }} - 1;"),
    "scattered_mask": (_C + "store_lanes.j2", '"if (mask[k]) "', '"if (mask[k | 1]) "'),
    "streamed_value": (_C + "stream.j2", "*)p, ({{ vector }}){{ v }});", "*)p, ({{ vector }}){0});"),
    "transposed_overlap": (_C + "transpose.j2", "? top : rows - {{ side }};", "? top : 0;"),
    "transposed_rest": (_C + "transpose.j2", "i < rows; i++) {{ move }}", "i < rows - 1; i++) {{ move }}"),
    "bfloat16_byte": (_C + "load_bfloat16.j2", "-1, -1, 14, 15}", "-1, -1, 12, 15}"),
    "channel_offset": (_C + "read_channel.j2", "{0, 0, 0, 0, 1, 1, 1, 1}", "{0, 0, 0, 0, 0, 1, 1, 1}"),
    "three_bytes": (_C + "read_bytes.j2", " | p[n / 2] << 8 * (n / 2)", ""),
    "libm_lane": (_C + "each_lane.j2", "int k = 0;", "int k = 1;"),
    # Lowering
    "unmasked_tail": (_LOWER + "accumulators.py", "masked(point, state) if across_lanes else state\n        return self._assign(slot, self", "masked(point, state) if across_lanes and self.reduction.compensated else state\n        return self._assign(slot, self"),
    "block_not_cleared": (_LOWER + "accumulators.py", "for slot in others]", "for slot in others[1:]]"),
    "infinite_compensation": (_LOWER + "accumulators.py", "Term(select(eq(sub(lost, lost), 0), lost, 0))", "Term(lost)"),
    "search_lane": (_LOWER + "accumulators.py", "add(position, lane(width, point.lanes))", "add(position, splat(const(0, width), point.lanes))"),
    "scan_carry": (_LOWER + "accumulators.py", "(lanes - 1,) * lanes", "(lanes - 2,) * lanes"),
    "run_boundary": (_LOWER + "vector_loops.py", 'prim("max", threshold, start)', 'prim("max", add(threshold, 1), start)'),
    "band_past_end": (_LOWER + "loops.py", "add(span.start, turn), sub(span.stop, 1)", 'add(span.start, turn), prim("max", sub(span.stop, 2), span.start)'),
    "first_block": (_LOWER + "nests.py", "select(is_first, i, load(point, a))", "splat(i, point.lanes)"),
    "scatter_overwrites": (_LOWER + "nests.py", "if tensor.op.accumulate:", "if False:"),
    "strict_comparison": (_LOWER + "values.py", ' - int(name in ("lt", "gt"))', ' - int(name in ("lt", "gt", "le", "ge"))'),
    "rows_share_scratch": (_LOWER + "tiles.py", "offset += point.known[rows] * point.algebra.extent(room)", "offset += point.known[rows] * 32"),
    "last_tie_wins": ("fuser/ops/reducers.py", "Term(b[-1]) < Term(a[-1])", "Term(b[-1]) > Term(a[-1])"),
    "minimum_drops_nan": ("fuser/ops/reducers.py", '_or_nan(primitive("min", x, best), x)', 'primitive("min", x, best)'),
    # Schedules
    "gap_between_routines": (_SCHEDULE + "choices.py", 'apply("lt", *condition.operands[::-1]) if', 'apply("lt", apply("add", condition.operands[1], 1), condition.operands[0]) if'),
    "rows_counted_twice": (_SCHEDULE + "cpu/rows.py", "fills = is_multiple(rows, presets.ROWS_AT_ONCE)", "fills = is_multiple(rows, 2)"),
    "long_rows_unserved": (_SCHEDULE + "cpu/rows.py", " + only_if(shared, in_chunks(mapper))", ""),
    "partial_tile_lost": (_SCHEDULE + "language/loops.py", "ceil_div(reach, factor)", '(ceil_div(reach, factor) if label != "tile" else ceil_div(ceil_div(axis.extent, integer(2)), factor))'),
    "scatter_without_base": (_SCHEDULE + "cpu/elements.py", "return [base, updates]", "return [updates, base]"),
    "scatter_in_lanes": (_SCHEDULE + "cpu/elements.py", "updates.vectorize(leaves[-1])", "updates._check_order = id; updates.reorder(*leaves[::-1]); updates.vectorize(leaves[0])"),
}
# fmt: on
