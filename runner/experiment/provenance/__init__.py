"""What a run depends on: its code, data, environment and config, and whether they have changed."""
