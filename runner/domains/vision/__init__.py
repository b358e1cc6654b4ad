"""Images: readers of folders and IDX files, augmentation, and convolutional models."""
