"""`model=hf`: a Hugging Face text or image model."""

from runner.integrations.hf.model import load_classifier, load_model

__all__ = ["load_classifier", "load_model"]
