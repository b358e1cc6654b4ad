"""The shapes of values that cross packages. Only users' own objects may be of any type."""

from typing import Any, TypeAlias

Sample: TypeAlias = Any
"""One item of a user's data set."""
Data: TypeAlias = Any
"""A user's Dataset, DataLoader or list of batches: anything that can be indexed or iterated."""
Batch: TypeAlias = Any
"""Samples as a loader has collated them, or a part of that, such as the inputs or the target."""
ModelOutput: TypeAlias = Any
"""Whatever a user's model returns."""
StateDict: TypeAlias = dict[str, Any]
"""What `state_dict` gives. Users' models, tasks, hooks and optimizers choose its content."""

Json: TypeAlias = "bool | int | float | str | list[Json] | dict[str, Json] | None"
