"""Batches in an order that depends on (seed, epoch) alone, from any position."""

from runner.loading.base import Loader, LoadOptions
from runner.loading.choose import make_loader

__all__ = ["LoadOptions", "Loader", "make_loader"]
