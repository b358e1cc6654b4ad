"""`model=hf`: a Hugging Face text or image model."""

from runner.integrations.hf.classifier import load_classifier

__all__ = ["load_classifier"]
