"""The ways in. Each builds the same IR."""
