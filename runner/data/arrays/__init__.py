"""`data=arrays`: NumPy arrays."""

from runner.data.arrays.loading import load_arrays
from runner.data.arrays.preprocessing import ArrayPreprocessing

__all__ = ["ArrayPreprocessing", "load_arrays"]
