"""The tensor IR: what a program computes, with symbolic extents."""
