"""All that depends on the version of Python: reading bytecode, and going on in the middle of it."""
