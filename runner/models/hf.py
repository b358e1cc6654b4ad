"""`model=hf`: a Hugging Face text or image model."""

from runner.integrations.hf.model import load_model

__all__ = ["load_model"]
