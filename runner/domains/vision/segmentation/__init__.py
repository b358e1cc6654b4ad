"""Segmentation: a class for each pixel, learnt from folders of images and masks."""
