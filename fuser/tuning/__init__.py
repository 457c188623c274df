"""Searches schedules on the user's own device. `tuner.py` is the way in."""
