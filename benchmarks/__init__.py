"""Speed against other libraries and against the memory system: `python -m benchmarks`."""
