"""The checked primitives, which are the only way to change a schedule."""
