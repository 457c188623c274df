"""Reports on what the compiler makes of a fusion, and why."""

from fuser.tools.inspection.building import flatten, inspect
from fuser.tools.inspection.report import Report

__all__ = ["Report", "flatten", "inspect"]
