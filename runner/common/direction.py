"""Which way a metric improves."""

from typing import Literal

Direction = Literal["min", "max"]
"""Whether the lower or the higher value of a metric is better."""
