"""Training once the steps that a sweep's trials have in common. Start with `branches.py`."""
