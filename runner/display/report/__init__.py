"""The HTML report: one file, with its scripts, styles and images inside."""
