"""Find, compose and check configs. Nothing here imports torch."""
