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
    is_users = "torch" in sys.modules and not gc.get_freeze_count()
    if is_users or library in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
