"""A function's signature, whatever its annotations name."""

import inspect
import sys
from collections.abc import Callable


def signature(function: Callable[..., object]) -> inspect.Signature:
    """As `inspect.signature`, which in Python 3.14 fails on `TYPE_CHECKING` annotations."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)
