"""Loggers for MLflow, TensorBoard and Weights & Biases."""
