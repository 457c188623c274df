"""Reports on what the compiler makes of a fusion, and why."""

from fuser.tools.common.arrays import describe_shapes
from fuser.tools.inspection.building import inspect
from fuser.tools.inspection.contents import Stretch
from fuser.tools.inspection.report import Report

__all__ = ["Report", "Stretch", "describe_shapes", "inspect"]
