"""Tasks whose inputs or targets are text."""
