"""The HTML report: one file, with its scripts, styles and images inside."""

from runner.display.report.page import Report

__all__ = ["Report"]
