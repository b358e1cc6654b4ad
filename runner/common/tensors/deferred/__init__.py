"""Building a model whose large tensors take no memory until they are used.

Like one on the meta device, a deferred tensor has a shape and no storage. It also knows the
operators that made it, and the generator's state before each. So it gets the very values of an
ordinary build, from a constructor that needn't know, where the meta device would need a second
initialisation that draws other numbers.
"""

from runner.common.tensors.deferred.tensor import (
    SMALLEST,
    Deferred,
    deferring,
    from_reader,
    is_deferred,
    is_deferring,
    ordinary,
    stop_deferring,
    value_of,
)

__all__ = [
    "SMALLEST",
    "Deferred",
    "deferring",
    "from_reader",
    "is_deferred",
    "is_deferring",
    "ordinary",
    "stop_deferring",
    "value_of",
]
