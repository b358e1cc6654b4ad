"""Dynamo and Inductor as separate tools. Where one of these calls fails, a step runs eagerly."""

import copy
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from types import FunctionType
from typing import TYPE_CHECKING, TypeVar, cast

import torch
from torch import Tensor
from torch.fx import GraphModule

from runner.common.tensors.torch_compat import public_only

if TYPE_CHECKING:
    from torch._dynamo.types import GuardFilterEntry

T = TypeVar("T")
Function = Callable[..., object]
Compiled = Callable[..., Sequence[Tensor]]
_NODES_FOR_CPP = 1000
"""A small graph's kernels are called from C++, as Python would take longer than they do."""
Backend = Callable[[GraphModule, Sequence[Tensor]], Callable[..., object]]


class Captured:
    """A function whose tensor operations go to `backend` as one graph. Otherwise it raises.

    Entering Dynamo costs as much as a small model's step. So while the guards of the last capture
    hold, the code that Dynamo wrote for it is called directly.
    """

    def __init__(
        self, function: FunctionType, backend: Backend, opaque: Iterable[Function]
    ) -> None:
        from torch._dynamo import config

        config.skip_nnmodule_hook_guards = False  # A hook that is added later must be noticed.
        config.use_numpy_random_stream, config.record_runtime_overhead = True, False
        config.recompile_limit = max(config.recompile_limit, config.accumulated_recompile_limit)
        for each in opaque:
            torch.compiler.allow_in_graph(each)
        # Dynamo keeps its graphs on the code object, which every trainer would otherwise share.
        code, self._cells = function.__code__.replace(), function.__closure__ or ()
        self._function = FunctionType(code, function.__globals__, closure=self._cells)
        self._through_dynamo = torch.compile(
            self._function,
            backend=lambda graph, inputs, **_: backend(graph, inputs),
            fullgraph=True,
            dynamic=False,
            options={"guard_filter_fn": _not_of_own_modules},
        )
        values = (cell.cell_contents for cell in self._cells)
        self._free = dict(zip(code.co_freevars, values, strict=True))
        self._direct: tuple[Callable[[dict[str, object]], bool], Function] | None = None

    def __call__(self, **arguments: object) -> object:
        if self._direct is not None and self._direct[0](self._free | arguments):
            return self._direct[1](**arguments)
        self._direct = None
        returned = self._through_dynamo(**arguments)
        if not public_only():
            with suppress(AttributeError, ImportError, TypeError, ValueError):
                self._direct = self._last_capture()
        return returned

    def _last_capture(self) -> tuple[Callable[[dict[str, object]], bool], Function]:
        from torch._dynamo.eval_frame import _debug_get_cache_entry_list

        entry, *_ = _debug_get_cache_entry_list(self._function.__code__)
        names = {
            name: _outside_dynamo(value) if name in entry.code.co_names else value
            for name, value in self._function.__globals__.items()
        }
        return entry.guard_manager.root.check, FunctionType(entry.code, names, closure=self._cells)


def _not_of_own_modules(guards: Sequence["GuardFilterEntry"]) -> list[bool]:
    """The names in runner's modules don't change, and checking them is half of the guards' time."""
    return [not guard.name.startswith("G['__import_runner_dot_") for guard in guards]


def _outside_dynamo(function: T) -> T:
    """Without the wrappers that only switch Dynamo off, for a caller that it isn't watching."""
    while getattr(function, "_torchdynamo_wrapper_id", None) == id(function) and not public_only():
        if not getattr(function, "_torchdynamo_disable", False):
            break
        function = vars(function)["_torchdynamo_orig_callable"]
    return function


def traced(function: Callable[..., object], inputs: Sequence[Tensor]) -> GraphModule:
    """The operators that `function` runs, backward passes included. The inputs don't change."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(lambda *given: function(*given), tracing_mode="fake")(*inputs)


def compiled_graph(graph: GraphModule, inputs: Sequence[Tensor]) -> Compiled:
    from torch._inductor import compile

    # With torch's own random kernels, dropout draws what it does eagerly.
    options = {"fallback_random": True, "compile_threads": 1}
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        # Skips Inductor's test builds for AVX, which take seconds. Any compiler for torch has it.
        options["cpp.vec_isa_ok"] = True
    if all(each.is_cpu for each in inputs) and len(graph.graph.nodes) <= _NODES_FOR_CPP:
        with suppress(Exception):  # It knows fewer operators than the Python wrapper does.
            # Precompiling the headers takes longer than it saves, as there is only one file.
            in_cpp = {"cpp_wrapper": True, "cpp_cache_precompile_headers": False}
            made = compile(copy.deepcopy(graph), list(inputs), options | in_cpp)
            return cast(Compiled, _outside_dynamo(made))
    return cast(Compiled, _outside_dynamo(compile(graph, list(inputs), options)))


def reason(error: BaseException) -> str:
    """Why compiling failed, in a line."""
    text = str(getattr(error, "inner_exception", None) or error).strip()
    if "C++ compiler" in text:
        return "there is no working C++ compiler. Install g++, or name one in CXX"
    line = text.partition("\n")[0].rstrip(".")[:200] or type(error).__name__
    frames = getattr(error, "real_stack", None)
    return f"{line} (at {frames[-1].filename}, line {frames[-1].lineno})" if frames else line
