"""An exact, fast experiment runner for PyTorch."""
