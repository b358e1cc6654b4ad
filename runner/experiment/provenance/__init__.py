"""What a run rests on: its code, data, environment and config, and whether they have changed."""
