"""Find, compose and check configs. Nothing here imports torch."""

from runner.config.compose import Composer, compose
from runner.config.resolved import Config

__all__ = ["Composer", "Config", "compose"]
