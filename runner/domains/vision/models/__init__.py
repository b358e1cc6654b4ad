"""Convolutional models."""
