"""Turns a flow into steps: where its loops run, and which memory its tensors have."""
