"""Turns a scheduled segment into kernel IR."""
