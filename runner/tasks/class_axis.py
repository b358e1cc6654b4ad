"""Which axis of a model's output has the classes."""

from torch import Size, Tensor

from runner.errors import ConfigError

NO_AXIS = 0
"""Stands for an output with one logit at each position, and no axis for the classes."""


def checked_axis(axis: int, output: Tensor) -> int:
    """`task.class_axis` for this output. The last axis is -1, whatever it was called."""
    if not -output.dim() < axis < output.dim() or axis == 0:
        raise ConfigError(
            f"task.class_axis is {axis}, but the model's output has shape {tuple(output.shape)}. "
            "Use 1 for (N, classes, ...), or -1 for (N, ..., classes)."
        )
    return -1 if axis % output.dim() == output.dim() - 1 else axis % output.dim()


def without(shape: Size, axis: int) -> Size:
    axis %= len(shape)
    return shape[:axis] + shape[axis + 1 :]


def fits(output: Size, target: Size, axis: int) -> bool:
    """Whether the targets have a class id for each position, perhaps in an axis of one."""
    if len(target) == len(output) and target[axis] == 1:
        target = without(target, axis)
    return target == without(output, axis)


def usual_axis(output: Tensor) -> int:
    """Sequence models put the classes last, and convolutions on images second."""
    return 1 if output.dim() > 3 else -1
