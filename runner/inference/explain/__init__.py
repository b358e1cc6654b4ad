"""runner explain: what a model leans on, and where it goes wrong."""
