"""The graph summary: what one real forward pass of a model runs, and what that costs."""

from runner.graph.snapshot import untouched
from runner.graph.summary import summarize, summarize_call

__all__ = ["summarize", "summarize_call", "untouched"]
