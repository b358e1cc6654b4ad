"""Hugging Face: names on the hub, tokenizers and image settings."""
