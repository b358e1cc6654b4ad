"""Evaluators of tags, next tokens and generated text."""
