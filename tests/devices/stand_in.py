"""An accelerator without the hardware: `trainer.device=standin`, after `install(rules)`.

Its tensors are real ones on torch's spare device type. Each one's memory belongs to a CPU tensor,
and each operator runs the CPU's kernel on those. It refuses what the real device would, and lists
where the host would have waited. Under CUDA's rules it pins memory and records graphs, and several
processes get a group with NCCL's limits. Its streams only have names, Inductor leaves a graph as it
is, and it has no autocast or generator.

Installing can't be undone, so it needs a process of its own.
"""

import os
import traceback
import warnings
import weakref
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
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
_READ_BY_HOST = {"_local_scalar_dense", "equal", "linalg_eig", "_linalg_eigh"}
_SIZED_BY_VALUES = {"bincount", "masked_select", "nonzero", "_unique2", "unique_consecutive"}
_STAGED_BYTES = 2**16  # CUDA copies so much from pageable memory without waiting.
_now = SimpleNamespace(held=0, peak=0, graph=None, is_used=False, is_bad_fork=False, sync_mode=0)
_libraries = []  # Registrations end when their library is collected.


class _Backend:
    """What `torch.standin` offers."""

    def memory_allocated(self):
        return _now.held

    def max_memory_allocated(self):
        return _now.peak

    def reset_peak_memory_stats(self):
        _now.peak = _now.held

    def __getattr__(self, name):
        answers = {"is_available": True, "is_initialized": True, "device_count": 1}
        answers |= {"current_device": 0, "_is_in_bad_fork": False}
        answers |= dict.fromkeys(("manual_seed", "manual_seed_all", "set_rng_state", "synchronize"))
        answers |= {"get_amp_supported_dtype": [torch.float16, torch.bfloat16]}
        answers |= {"get_rng_state": torch.zeros(1, dtype=torch.uint8, device="cpu")}
        if name not in answers:
            raise AttributeError(name)
        return lambda *_, **__: answers[name]


class _Stream:
    def __init__(self, device=None):
        self.wait_stream = lambda _: None


class _Graph:
    """Replays the device's kernels on the same memory, with the host's numbers as they were."""

    def __init__(self):
        self.kernels, self.overwritten, self.is_invalid = [], [], False

    def add(self, kernel, tensors):
        """Call this before the kernel runs, so that its writes can be undone."""
        self.overwritten += [(each, each.clone()) for each in tensors]
        self.kernels.append([kernel, None])

    def replay(self):
        for kernel, outputs in self.kernels:
            for old, new in zip(*map(pytree.tree_leaves, (outputs, kernel())), strict=True):
                if isinstance(old, torch.Tensor):
                    old.copy_(new)


class _CudaBackend(_Backend):
    Stream, CUDAGraph = _Stream, _Graph

    def __init__(self):
        self._stream = _Stream()

    def get_sync_debug_mode(self):
        return _now.sync_mode

    def set_sync_debug_mode(self, mode):
        _now.sync_mode = mode

    def is_tf32_supported(self):
        return True

    def stream(self, stream):
        return nullcontext()

    def current_stream(self, device=None):
        return self._stream

    def set_stream(self, stream):
        self._stream = stream

    @contextmanager
    def graph(self, graph, capture_error_mode):
        """As `torch.cuda.graph`, which doesn't leave its stream if the capture is invalid."""
        outer, self._stream, _now.graph = self._stream, _Stream(), graph
        draws = torch.get_rng_state()
        try:
            yield
        finally:
            _now.graph = None
            torch.set_rng_state(draws)
            for tensor, values in reversed(graph.overwritten):  # A capture runs no kernel.
                tensor.copy_(values)
            if graph.is_invalid:
                raise RuntimeError("operation failed due to a previous error during capture")
            self._stream = outer


def _pin_memory(tensor):
    """As in torch, the copy keeps the strides, so it fails if elements share memory."""
    if not tensor.is_cpu:
        raise RuntimeError("only dense CPU tensors can be pinned")
    made = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)
    made.untyped_storage().is_page_locked = True
    return made


class _Nccl(dist.ProcessGroup):
    """gloo, for the stand-in's tensors too, and without its sparse sums."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return NAME

    def _run(self, name, result, *args):
        hosts = pytree.tree_map_only(_is_ours, _on_host, args)
        getattr(self._gloo, name)(*hosts).wait()
        (done := torch.futures.Future()).set_result(result)
        return torch._C._distributed_c10d._create_work_from_future(done)

    def allreduce(self, tensors, options):
        if tensors[0].is_sparse:
            raise RuntimeError("NCCL does not support all_reduce with sparse tensors")
        return self._run("allreduce", tensors, tensors, options)

    def broadcast(self, tensors, options):
        return self._run("broadcast", tensors, tensors, options)

    def allgather(self, outputs, tensors, options):
        return self._run("allgather", outputs, outputs, tensors, options)


def _deepcopy(tensor, memo, usual=torch.Tensor.__deepcopy__):
    """torch would copy the storage, which it can't allocate here."""
    if not _is_ours(tensor):
        return usual(tensor, memo)
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _join_group(join, backend, **options):
    dist.Backend.register_backend(NAME, _Nccl, devices=["cpu", NAME])
    join(NAME, **options)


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
    _allocate(memory.nbytes())
    weakref.finalize(borrowed, _allocate, -memory.nbytes())
    layout = host.storage_offset(), host.shape, host.stride()
    _aten.set_.source_Storage_storage_offset.redispatch(_AS_CPU, tensor, borrowed, *layout)
    return tensor


def _allocate(size):
    _now.held += size
    _now.peak = max(_now.peak, _now.held)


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
        if _now.is_bad_fork:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        if self.rules == "mps" and kwargs.get("found_inf") is not None:
            raise RuntimeError("grad_scale and found_inf are not supported on MPS")
        _now.is_used = True
        self._check_devices(args, kwargs)
        if self._would_wait(args):
            if _now.graph:
                _now.graph.is_invalid = True
                raise RuntimeError("operation not permitted when stream is capturing")
            waits.append(f"{self.name} at {_caller()}")
            if _now.sync_mode == "warn":
                warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        given = {}

        def lower(value):
            if not _is_ours(value):
                value = value.clone() if _now.graph and torch.is_tensor(value) else value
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
        kernel = partial(self.operator, *self._with_numbers_wrapped(host_args), **host_kwargs)
        if _now.graph:
            _now.graph.add(kernel, [host_args[0]] if self.name.endswith("_") else [])
        result = kernel()
        if _now.graph:
            _now.graph.kernels[-1][1] = result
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
            to, source = args[:2]
            is_pinned = hasattr(source.untyped_storage(), "is_page_locked")
            is_slow = self.rules == "cuda" and source.nbytes > _STAGED_BYTES and not is_pinned
            return to.device != source.device and (is_slow or not any(args[2:]))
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
    _setup_privateuseone_for_python_backend(NAME, _CudaBackend() if rules == "cuda" else _Backend())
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
    torch.Tensor.__deepcopy__ = _deepcopy
    if rules == "mps":
        torch.Tensor.is_mps = property(_is_ours)
    else:
        from runner.engine import compiled_graph

        compiled_graph.compiled_graph = lambda graph, inputs: torch.no_grad()(graph.forward)
        torch.Tensor.pin_memory, torch.Tensor.record_stream = _pin_memory, lambda *_: None
        dist.init_process_group = partial(_join_group, dist.init_process_group)
        os.register_at_fork(after_in_child=lambda: setattr(_now, "is_bad_fork", _now.is_used))


def environment(folder):
    """Variables under which each Python process has the stand-in, with CUDA's rules."""
    Path(folder, "sitecustomize.py").write_text("import stand_in\nstand_in.install('cuda')\n")
    paths = (folder, Path(__file__).parent, os.environ.get("PYTHONPATH"))
    return {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}
