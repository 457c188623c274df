"""Library calls and custom ops: their registry, and what their rules and handlers are given."""
