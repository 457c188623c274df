"""The op table, and each op's arithmetic in kernel primitives."""
