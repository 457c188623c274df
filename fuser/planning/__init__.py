"""Describes a call as data: guards, checks, buffers and launches."""
