"""Plumbing that every layer shares. Each file is named for its one job."""
