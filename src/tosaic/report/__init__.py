"""A program's figures, for a terminal, a page and another program."""

from tosaic.report.figures import Layer
from tosaic.report.report import Report, strict_json

__all__ = ["Layer", "Report", "strict_json"]
