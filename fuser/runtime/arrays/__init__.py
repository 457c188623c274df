"""Reads the arguments of a call, and ties torch's tensors into autograd."""
