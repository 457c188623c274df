"""Builds, caches and launches plans. Imports no compiler stage."""
