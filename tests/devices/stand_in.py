"""An accelerator without the hardware: `trainer.device=standin`, after `install(rules)`.

Its tensors are real ones on torch's spare device type. Each one's memory belongs to a CPU tensor,
and each operator runs the CPU's kernel on those. It refuses what the real device would, and lists
where the host would have waited. It has no streams, fused optimizers, autocast or generator.

Installing can't be undone, so it needs a process of its own.
"""

import traceback
from functools import partial
from pathlib import Path

import torch
from torch.utils import _pytree as pytree
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "standin"
waits = []
"""The operator and the caller's line, each time that a real device would hold up the host."""

_aten = torch.ops.aten
_AS_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_ONLY_METADATA = {"as_strided", "is_set_to", "set_", "unfold", "view", "_reshape_alias"}
_ONLY_METADATA |= {"view_as_complex", "view_as_real"}
_COMPOSITE_ON_CPU = {"convolution", "convolution_backward", "copy_", "native_group_norm"}
_COMPOSITE_ON_CPU |= {"native_layer_norm"}
_HOST_ONLY = {"_fused_sdp_choice", "_pin_memory", "is_pinned"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_TAKE_HOST_TENSORS = {"copy_", "_ctc_loss", "_ctc_loss_backward"}
_READ_BY_HOST = {"_local_scalar_dense", "equal"}
_SIZED_BY_VALUES = {"bincount", "masked_select", "nonzero", "_unique2", "unique_consecutive"}
_libraries = []  # Registrations end when their library is collected.


class _Backend:
    """What `torch.standin` offers."""

    def __getattr__(self, name):
        answers = {"is_available": True, "is_initialized": True, "device_count": 1}
        answers |= {"current_device": 0, "_is_in_bad_fork": False}
        answers |= dict.fromkeys(("manual_seed", "manual_seed_all", "set_rng_state", "synchronize"))
        answers |= {"get_amp_supported_dtype": [torch.float16, torch.bfloat16]}
        answers |= {"get_rng_state": torch.zeros(1, dtype=torch.uint8, device="cpu")}
        if name not in answers:
            raise AttributeError(name)
        return lambda *_, **__: answers[name]


def _is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _on_host(tensor):
    """A CPU tensor over the same memory."""
    host = torch.empty(0, dtype=tensor.dtype)
    memory = getattr(tensor.untyped_storage(), "owner", None)
    if memory is None:
        return host.new_empty(tensor.shape)
    return host.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _over(host, tensor=None):
    """`tensor`, or a new one on the device, over the memory of a CPU tensor."""
    if tensor is None:
        tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    memory = host.untyped_storage()
    borrowed = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device(NAME, 0), memory.nbytes()
    )
    borrowed.owner = memory
    layout = host.storage_offset(), host.shape, host.stride()
    _aten.set_.source_Storage_storage_offset.redispatch(_AS_CPU, tensor, borrowed, *layout)
    return tensor


def _without_mps_kernel():
    """From the table of operators that torch ships."""
    import torchgen
    import yaml

    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    for entry in yaml.load(table.read_text(), yaml.CSafeLoader):
        backends = {key.strip() for keys in entry.get("dispatch", ()) for key in keys.split(",")}
        inherits = entry.keys() & {"structured_delegate", "ufunc_inner_loop"}
        has_kernel = "MPS" in backends or any(key.startswith("Composite") for key in backends)
        if "CPU" in backends and not (has_kernel or inherits):
            yield entry["func"].partition("(")[0]


def _caller():
    """The innermost line outside torch. Autograd's own thread has none."""
    for frame in traceback.extract_stack()[::-1]:
        if not {"torch", "stand_in.py"}.intersection(Path(frame.filename).parts):
            return f"{Path(frame.filename).name}:{frame.name}"
    return "backward"


class _Kernel:
    def __init__(self, operator, rules, is_missing):
        self.operator, self.rules, self.is_missing = operator, rules, is_missing
        self.name = operator.overloadpacket.__name__

    def __call__(self, *args, **kwargs):
        if self.is_missing:
            raise NotImplementedError(f"{self.operator} is not implemented for the MPS device")
        self._check_devices(args, kwargs)
        if self._would_wait(args):
            waits.append(f"{self.name} at {_caller()}")
        given = {}

        def lower(value):
            if not _is_ours(value):
                return torch.device("cpu") if isinstance(value, torch.device) else value
            host = _on_host(value)
            given[id(host)] = host, value
            return host

        def lift(host):
            if id(host) in given:
                return given[id(host)][1]
            if self.rules == "mps" and host.dtype in (torch.float64, torch.complex128):
                raise TypeError("The MPS framework doesn't support float64")
            return _over(host)

        host_args, host_kwargs = pytree.tree_map(lower, (args, kwargs))
        result = self.operator(*self._with_numbers_wrapped(host_args), **host_kwargs)
        for host, tensor in given.values():
            if (host.shape, host.stride()) != (tensor.shape, tensor.stride()):  # An `out` grew.
                _over(host, tensor)
        return args[0] if self.name == "copy_" else pytree.tree_map_only(torch.Tensor, lift, result)

    def _with_numbers_wrapped(self, args):
        for value, declared in zip(args, self.operator._schema.arguments, strict=False):
            if isinstance(value, int | float) and str(declared.type) == "Tensor":
                value = torch.tensor(value, dtype=torch.result_type(args[0], value))
            yield value

    def _check_devices(self, args, kwargs):
        if self.name in _TAKE_HOST_TENSORS or (self.name in _INDEXING and _is_ours(args[0])):
            return
        tensors = [t for t in pytree.tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        writes_to_host = self.name.endswith("_") and tensors and not _is_ours(tensors[0])
        if writes_to_host or any(t.dim() and not _is_ours(t) for t in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {self.operator}")

    def _would_wait(self, args):
        if self.name == "copy_":
            return args[0].device != args[1].device and not any(args[2:])
        if self.name == "index":  # A mask sizes the result, and indices on the host are copied.
            return any(i is not None and (i.dtype == torch.bool or i.is_cpu) for i in args[1])
        return self.name in _READ_BY_HOST | _SIZED_BY_VALUES


def _lstm_cell(from_input, from_hidden, cell, input_bias=0, hidden_bias=0):
    gates = sum(
        part for part in (from_input, from_hidden, input_bias, hidden_bias) if part is not None
    )
    write, keep, candidate, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + write.sigmoid() * candidate.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        from_input, from_hidden = from_input + input_bias, from_hidden + hidden_bias
    (a, b, c), (d, e, f) = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
    return torch.lerp((c + (a + d).sigmoid() * f).tanh(), hidden, (b + e).sigmoid()), from_input


def install(rules):
    """`rules` is "cuda" or "mps". MPS has no float64, and lacks some operators."""
    _setup_privateuseone_for_python_backend(NAME, _Backend())
    missing = set(_without_mps_kernel()) if rules == "mps" else set()
    aten, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend((aten, everything))
    for qualified in torch._C._dispatch_get_all_op_names():
        space, _, overloaded = qualified.partition("::")
        name, _, overload = overloaded.partition(".")
        on_cpu = torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CPU")
        if space != "aten" or name in _HOST_ONLY or not (on_cpu or overloaded in _COMPOSITE_ON_CPU):
            continue
        operator = getattr(getattr(_aten, name), overload or "default")
        kernel = _Kernel(operator, rules, overloaded in missing)
        aten.impl(
            operator,
            partial(operator.redispatch, _AS_CPU) if name in _ONLY_METADATA else kernel,
            "PrivateUse1",
        )
    # Off the CPU, recurrent layers call these instead of their plain steps.
    aten.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
    aten.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # `Module.to` then keeps its Parameters.
        aten.impl("_has_compatible_shallow_copy_type", lambda *_: True, key)
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    torch.accelerator.synchronize = lambda *_: None
