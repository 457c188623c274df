"""Schedules for a GPU. `scheduler.py` is the way in."""
