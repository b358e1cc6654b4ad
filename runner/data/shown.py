"""What `show_row` returns: a row of training data as `runner preview` shows it."""

from typing import NamedTuple

import numpy as np


class Piece(NamedTuple):
    """A stretch of a text."""

    text: str
    learnt: bool = False
    """Whether the loss is on it."""
    label: str | None = None
    """What is learnt for it, if not the text itself."""


ShownRow = dict[str, str | list[Piece] | np.ndarray]
"""A row's parts by name. An array is a picture, shaped (channels, height, width)."""
