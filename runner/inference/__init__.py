"""Using a trained run: eval, explain, predict and export."""
