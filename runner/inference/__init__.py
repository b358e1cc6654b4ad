"""Using a trained run: eval, predict and export."""
