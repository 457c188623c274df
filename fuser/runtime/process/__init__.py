"""The process as a whole: its threads, forks, signals, collector and limits."""
