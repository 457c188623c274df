"""`fuser.jit`: runs a NumPy function on stand-ins for its arrays, and records a fusion."""
