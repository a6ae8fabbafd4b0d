"""Showing a plan: `explain`, its text and page, the command line, and the logging switch."""

from .report import Report, explain

__all__ = ["Report", "explain"]
