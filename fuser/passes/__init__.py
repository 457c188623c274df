"""Rewrites from fusion to fusion."""
