"""From sources to loaded code, by way of the compilers and the disk cache."""
