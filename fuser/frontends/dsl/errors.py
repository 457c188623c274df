"""Errors that scripts written for nvFuser catch by a built-in type."""

from fuser.errors import DefinitionError, FuserError


class ArgumentTypeError(DefinitionError, TypeError):
    """An argument of a DSL call has the wrong Python type."""


class EmptyFusionError(DefinitionError, NotImplementedError):
    """A definition has no output to compute."""


class ValidationError(FuserError, AssertionError):
    """A result differs from its reference."""


class NoSavedInputsError(FuserError, AssertionError):
    """No call has saved its inputs for a repro script."""
