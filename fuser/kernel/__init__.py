"""The kernel IR: loops, loads, stores and primitives, with no target syntax."""
