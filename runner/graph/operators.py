"""Which torch calls are operators, what each is called, and its multiply-accumulates (MACs).

Only sums of products count: matrix products, convolutions, recurrences and attention. Operators
known to have none cost 0. Any other operator is not counted, which is never shown as 0.
"""

import dataclasses
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from runner.common.artefacts import Shapes
from runner.common.tensors.torch_compat import Args, Kwargs, is_pointwise

_FREE = """
    getitem setitem view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze t
    transpose permute movedim moveaxis swapaxes swapdims adjoint expand expand_as broadcast_to
    broadcast_tensors contiguous clone detach copy narrow select slice split split_with_sizes
    tensor_split chunk unbind cat stack hstack vstack dstack column_stack repeat repeat_interleave
    tile roll flip fliplr flipud rot90 pad unfold fold as_strided diag diagonal diag_embed
    block_diag tril triu real imag complex view_as_real view_as_complex atleast_1d atleast_2d
    atleast_3d pixel_shuffle pixel_unshuffle channel_shuffle meshgrid pack_padded_sequence
    pad_packed_sequence pad_sequence to type type_as float double half bfloat16 long int short
    bool byte cpu cuda to_dense to_sparse coalesce values indices sparse_coo_tensor

    tensor as_tensor asarray scalar_tensor arange linspace logspace eye fill zero one_hot rand
    randn randint randperm normal uniform bernoulli multinomial exponential poisson zeros ones
    empty full tril_indices triu_indices

    embedding embedding_bag embedding_renorm gather take take_along_dim index index_select
    index_add index_copy index_fill index_put scatter scatter_add scatter_reduce masked_fill
    masked_select masked_scatter where nonzero argwhere sort argsort topk kthvalue unique
    unique_consecutive bucketize searchsorted bincount isin isclose isfinite

    sum nansum mean nanmean prod max min amax amin aminmax argmax argmin median mode quantile std
    var std_mean var_mean norm linalg_norm linalg_vector_norm logsumexp cumsum cumprod cummax
    cummin logcumsumexp diff all any count_nonzero trace outer kron floor_divide

    relu relu6 leaky_relu prelu rrelu elu selu celu gelu silu mish glu hardtanh hardswish
    hardsigmoid hardshrink softshrink tanhshrink softplus softsign threshold logsigmoid softmax
    softmin log_softmax gumbel_softmax normalize batch_norm layer_norm group_norm instance_norm
    rms_norm local_response_norm weight_norm interpolate upsample grid_sample cosine_similarity
    pairwise_distance cross_entropy binary_cross_entropy binary_cross_entropy_with_logits kl_div
"""
_FREE_NAMES = frozenset(_FREE.split())
_FREE_FAMILIES = re.compile(r".*pool\dd|.*dropout(\dd)?|.*_like|new_.*|.*_loss|fake_quantize_.*")
_ARITHMETIC = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift"
_PLAIN_FORMS = {f"__{form}{name}__": name for name in _ARITHMETIC.split() for form in "ri"}
_SPELLINGS = {
    **dict.fromkeys(("truediv", "true_divide", "divide"), "div"),
    **dict.fromkeys(("subtract", "rsub"), "sub"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    **dict.fromkeys(("rnn_tanh", "rnn_relu"), "rnn"),
    **dict.fromkeys(("rnn_tanh_cell", "rnn_relu_cell"), "rnn_cell"),
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    "multiply": "mul",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "invert": "bitwise_not",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    "log_sigmoid": "logsigmoid",
    "linalg_matmul": "matmul",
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


@dataclass
class Call:
    """An operator's arguments, and the first tensor that it returned."""

    args: Args
    kwargs: Kwargs
    output: Tensor

    def argument(self, position: int, *names: str) -> object:
        if position < len(self.args):
            return self.args[position]
        return next((self.kwargs[name] for name in names if name in self.kwargs), None)

    def tensor(self, position: int, *names: str) -> Tensor:
        if not isinstance(value := self.argument(position, *names), Tensor):
            raise TypeError(f"Argument {position} is not a tensor.")
        return value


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


def count_macs(name: str, call: Call) -> int | None:
    """The MACs of one call, or None if they are unknown."""
    if name not in _RULES:
        is_free = name in _FREE_NAMES or _FREE_FAMILIES.fullmatch(name) or is_pointwise(name)
        return 0 if is_free else None
    operands = tensors_in((call.args, call.kwargs))
    # Under vmap a tensor hides its mapped dimension, and a nested one has no single shape.
    if any(t.is_nested or torch.func.debug_unwrap(t) is not t for t in operands):
        return None
    try:
        return _RULES[name](call)
    except (IndexError, TypeError):  # A custom operator with a built-in's name.
        return None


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


def _product(left: Tensor, right: Tensor, output: Tensor) -> int | None:
    if left.layout == right.layout == torch.strided:
        return output.numel() * left.shape[-1]
    if right.layout == torch.strided and left.dim() == 2:
        return _stored_values(left) * (right.numel() // max(left.shape[-1], 1))
    if left.layout == torch.strided and right.dim() == 2:
        return _stored_values(right) * math.prod(left.shape[:-1])
    return None


def _stored_values(sparse: Tensor) -> int:
    return (sparse.coalesce() if sparse.is_sparse else sparse).values().numel()


def _matmul(call: Call) -> int | None:
    left, right = call.tensor(0, "input"), call.tensor(1, "other", "mat2", "vec", "tensor")
    return _product(left, right, call.output)


def _add_matmul(call: Call) -> int | None:
    left, right = call.tensor(1, "mat1", "batch1", "mat"), call.tensor(2, "mat2", "batch2", "vec")
    return _product(left, right, call.output)


def _linear(call: Call) -> int | None:
    return _product(call.tensor(0, "input"), call.tensor(1, "weight").t(), call.output)


def _bilinear(call: Call) -> int:
    # x1·W, then its product with x2.
    _, first, second = call.tensor(2, "weight").shape
    return call.output.numel() * (first * second + second)


def _inner(call: Call) -> int:
    left, right = call.tensor(0, "input"), call.tensor(1, "other")
    return call.output.numel() * left.shape[-1] if left.dim() and right.dim() else 0


def _vecdot(call: Call) -> int:
    return torch.broadcast_tensors(call.tensor(0, "x"), call.tensor(1, "y"))[0].numel()


def _tensordot(call: Call) -> int:
    # The operands hold M·K and K·N numbers, and the output M·N.
    left, right = call.tensor(0, "a"), call.tensor(1, "b")
    return math.isqrt(left.numel() * right.numel() * call.output.numel())


def _convolution(call: Call, transposed: bool = False) -> int:
    positions = call.tensor(0, "input") if transposed else call.output
    return positions.numel() * math.prod(call.tensor(1, "weight").shape[1:])


def _recurrence(call: Call) -> int:
    # Each matrix, of every layer, direction and projection, meets each time step once.
    steps = math.prod(call.tensor(0, "input", "data").shape[:-1])
    packed = isinstance(call.argument(3), list | tuple)
    weights = tensors_in(call.argument(3 if packed else 2, "params"))
    return steps * sum(weight.numel() for weight in weights if weight.dim() == 2)


def _cell(call: Call) -> int:
    rows = math.prod(call.tensor(0, "input").shape[:-1])
    return rows * (call.tensor(2, "w_ih").numel() + call.tensor(3, "w_hh").numel())


def _attention(call: Call) -> int:
    key, value = call.tensor(1, "key"), call.tensor(2, "value")
    return math.prod(call.output.shape[:-1]) * key.shape[-2] * (key.shape[-1] + value.shape[-1])


def _einsum(call: Call) -> int | None:
    """Operands are taken in pairs from the left, so the count is the same on any installation."""
    if not isinstance(call.args[0], str):
        return None
    operands = list(tensors_in(call.args[1:]))
    inputs, arrow, output = call.args[0].replace(" ", "").partition("->")
    terms = [_sizes(*pair) for pair in zip(inputs.split(","), operands, strict=True)]
    kept: set[str | int] = set(output) if arrow else {c for c in inputs if inputs.count(c) == 1}
    if "..." in output or not arrow:
        kept |= {label for term in terms for label in term if isinstance(label, int)}
    total, left = 0, terms[0]
    for position, right in enumerate(terms[1:], start=2):
        needed = kept.union(*terms[position:])
        summed = (left.keys() & right.keys()) - needed
        sizes = left | right
        left = {label: size for label, size in sizes.items() if label in needed}
        if summed:
            total += math.prod(left.values()) * math.prod(sizes[label] for label in summed)
    return total


def _sizes(term: str, operand: Tensor) -> dict[str | int, int]:
    """Label -> size, without broadcast dimensions. The axes of `...` count from the right."""
    before, _, after = term.partition("...")
    labels: list[str | int] = [*before, *range(len(before + after) - operand.dim(), 0), *after]
    return {label: size for label, size in zip(labels, operand.shape, strict=True) if size != 1}


_RULES: dict[str, Callable[[Call], int | None]] = {
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot", "vdot", "sparse_mm"), _matmul),
    **dict.fromkeys(("addmm", "baddbmm", "addmv", "sparse_addmm"), _add_matmul),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _convolution),
    **{f"conv_transpose{n}d": lambda call: _convolution(call, True) for n in (1, 2, 3)},
    **dict.fromkeys(("rnn", "lstm", "gru"), _recurrence),
    **dict.fromkeys(("rnn_cell", "lstm_cell", "gru_cell"), _cell),
    "convolution": lambda call: _convolution(call, bool(call.argument(6, "transposed"))),
    "addbmm": lambda call: call.tensor(1, "batch1").numel() * call.output.shape[-1],
    "linear": _linear,
    "bilinear": _bilinear,
    "inner": _inner,
    "linalg_vecdot": _vecdot,
    "tensordot": _tensordot,
    "einsum": _einsum,
    "scaled_dot_product_attention": _attention,
}
