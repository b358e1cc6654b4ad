"""Importing large libraries quickly."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing(library: str = "torch") -> Iterator[None]:
    """Imports make a great many objects that never die, so keep the collector away from them.

    A process that had torch before it first did this is the user's, and is left alone.
    """
    is_needless = library in sys.modules or not gc.isenabled()
    if is_needless or ("torch" in sys.modules and not gc.get_freeze_count()):  # Counting is slow.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
