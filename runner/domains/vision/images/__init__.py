"""Images in class folders."""

from runner.domains.vision.images.loading import load_images
from runner.domains.vision.images.preprocessing import ImagePreprocessing

__all__ = ["ImagePreprocessing", "load_images"]
