"""A symbolic fusion compiler: one compiled kernel serves every input size."""

from fuser.dtypes import DataType
from fuser.errors import FuserError

__all__ = ["DataType", "FuserError"]
