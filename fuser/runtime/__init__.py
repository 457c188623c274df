"""Builds, caches and launches plans. Imports no compiler stage."""

from fuser.runtime import hooks

hooks.bind()
