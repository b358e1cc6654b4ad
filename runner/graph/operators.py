"""Which torch calls are operators, and the names that a model's author knows them by."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import FrameType

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from runner.common.graph_record import Shapes

_ARITHMETIC = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift"
_PLAIN_FORMS = {f"__{form}{name}__": name for name in _ARITHMETIC.split() for form in "ri"}
_SPELLINGS = {
    "truediv": "div",
    "true_divide": "div",
    "divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "rsub": "sub",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "invert": "bitwise_not",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    "concat": "cat",
    "concatenate": "cat",
    "log_sigmoid": "logsigmoid",
    "linalg_matmul": "matmul",
    "rnn_tanh": "rnn",
    "rnn_relu": "rnn",
    "rnn_tanh_cell": "rnn_cell",
    "rnn_relu_cell": "rnn_cell",
}
# Other properties, such as `.data` and `.grad`, only hand over a tensor that exists.
_PROPERTIES = dict.fromkeys(("T", "mT", "H", "mH"), "transpose") | {"real": "real", "imag": "imag"}
_BOOKKEEPING = {"requires_grad", "share_memory", "deepcopy", "cudnn_rnn_flatten_weight"}

_TORCH = f"{Path(torch.__file__).parent}{os.sep}"
_TORCH_LAYERS = f"{Path(torch.nn.modules.__file__).parent}{os.sep}"
# What torch's own layers do on the way to their operator: initial states, masks, counters.
_PREPARATION = {
    "rnn.py": {"zeros", "unsqueeze", "squeeze", "index_select", "getitem"},
    "activation.py": {"zeros_like", "masked_fill", "transpose"},
    "transformer.py": {"zeros_like", "masked_fill", "full", "triu", "eq", "all"},
    "batchnorm.py": {"add"},
    "instancenorm.py": {"unsqueeze", "squeeze"},
}
_ATTENTION_STEPS = {"linear", "scaled_dot_product_attention", "bmm", "baddbmm", "softmax"}


def operator_name(function: object) -> str | None:
    """`x + y`, `1 + x`, `x += y` and `x.add_(y)` are all `add`. Bookkeeping calls give None."""
    name = getattr(function, "__name__", type(function).__name__)
    if name == "__get__":
        return _PROPERTIES.get(getattr(getattr(function, "__self__", None), "__name__", ""))
    name = name.partition(".")[0]  # An overload, such as `add.Tensor`.
    name = _PLAIN_FORMS.get(name, name).strip("_").removeprefix("special_")
    name = name.removesuffix("_with_indices")
    return None if name in _BOOKKEEPING else _SPELLINGS.get(name, name)


def is_hidden(name: str, frame: FrameType | None, in_attention: bool) -> bool:
    """Whether the call made from `frame` is the housekeeping of one of torch's own layers."""
    if in_attention:
        return name not in _ATTENTION_STEPS
    while frame is not None and (file := frame.f_code.co_filename).startswith(_TORCH):
        if file.startswith(_TORCH_LAYERS):
            return name in _PREPARATION.get(file.removeprefix(_TORCH_LAYERS), ())
        frame = frame.f_back
    return False


def tensors_in(value: object, levels: int = 6) -> Iterator[Tensor]:
    """The tensors in a tensor, sequence, mapping, dataclass or distribution, in order."""
    if isinstance(value, Tensor):
        yield value
        return
    if isinstance(value, PackedSequence):
        parts: Iterable[object] = [value.data]
    elif isinstance(value, list | tuple):
        parts = value
    elif isinstance(value, Mapping):
        parts = value.values()
    elif dataclasses.is_dataclass(value):
        parts = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    elif isinstance(value, torch.distributions.Distribution):
        parts = vars(value).values()
    else:
        return
    for part in parts if levels else ():
        yield from tensors_in(part, levels - 1)


def shapes_in(value: object) -> Shapes:
    return [
        [tensor.size(0), *[None] * (tensor.dim() - 1)] if tensor.is_nested else list(tensor.shape)
        for tensor in tensors_in(value)
    ]
