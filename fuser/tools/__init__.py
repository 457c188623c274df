"""Observers of the compiler. No stage imports them."""
