"""Images in class folders."""

from runner.data.images.loading import load_images
from runner.data.images.preprocessing import ImagePreprocessing

__all__ = ["ImagePreprocessing", "load_images"]
