"""Data sets, and the readers of users' files."""
