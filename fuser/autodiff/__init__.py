"""Reverse-mode differentiation, from a fusion to a fusion. See docs/gradients.md."""
