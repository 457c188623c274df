"""Schedules for a CPU. `scheduler.py` is the way in."""
