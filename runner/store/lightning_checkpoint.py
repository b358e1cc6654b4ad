"""The weights in a Lightning checkpoint, read without running the code that its pickle names.

`torch.load(weights_only=True)` refuses the whole file for one partial or config among the
hyperparameters. Here each such object is read as an empty placeholder, and nothing is imported.
"""

import pickle
import zipfile
from collections import OrderedDict
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor

_MAKE_TENSORS = ("_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_parameter")


class _Placeholder:
    """Takes whatever a pickle does to an object, and keeps none of it."""

    def _ignore(self, *_: object, **__: object) -> None: ...

    __init__ = __call__ = __setstate__ = __setitem__ = append = extend = add = _ignore


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch._utils" and name in _MAKE_TENSORS:
            return partial(super().find_class(module, name))  # A pickle can alter what it gets.
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        return type("Placeholder", (_Placeholder,), {})


def read_lightning_weights(path: Path) -> dict[str, Tensor] | None:
    """None if the file is no Lightning checkpoint, or can't be read in this way."""
    if not zipfile.is_zipfile(path):  # torch's older format would not go through our class.
        return None
    reader = SimpleNamespace(__name__=__name__, Unpickler=_Unpickler)
    try:
        content = torch.load(path, "cpu", pickle_module=reader, weights_only=False)
        if "pytorch-lightning_version" not in content:
            return None
        return {k: v for k, v in content["state_dict"].items() if isinstance(v, Tensor)}
    except Exception:  # A damaged pickle can fail in any way.
        return None
