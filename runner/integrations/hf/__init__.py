"""Hugging Face: its models, adapters, tokenizers and data sets."""
