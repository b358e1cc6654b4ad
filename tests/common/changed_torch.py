"""Trains with each optimizer, under a torch whose private names are "deleted", "wrong" or intact.

torch's own code still finds the originals, as it would after a renaming.
"""

import json
import sys
from types import ModuleType, SimpleNamespace

import psutil
import torch
import torch.utils._python_dispatch


def add_one(tensors, *args, **kwargs):
    for tensor in tensors:
        tensor.add_(1)


class Blind(torch.utils._python_dispatch.TorchDispatchMode):
    def __enter__(self): ...

    def __exit__(self, *error): ...


def wrong_loss(*args):
    return torch.tensor(0.0), torch.tensor(1.0)


aten = SimpleNamespace(nll_loss_forward=SimpleNamespace(default=wrong_loss))
aten.add = aten.mm = aten.linalg_inv = torch.ops.aten.add
WRONG = {
    torch: {
        **dict.fromkeys(
            ["_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_foreach_lerp_"], add_one
        ),
        "ops": SimpleNamespace(aten=aten),
    },
    torch.autograd.graph: {"_engine_run_backward": lambda *_, **__: None},
    torch.utils._python_dispatch: {"TorchDispatchMode": Blind},
    torch.utils.data.dataloader: {"_MultiProcessingDataLoaderIter": object},
    torch._C: {"_AutoDispatchBelowAutograd": torch.no_grad, "DisableTorchFunction": torch.no_grad},
    sys.modules["torch.optim.optimizer"]: {"_global_optimizer_pre_hooks": {0: print}},
}


def changed(name, wrong, how):
    def read(module):
        if not sys._getframe(1).f_globals["__name__"].startswith("runner"):
            return vars(module)[name]
        if how == "deleted":
            raise AttributeError(name)
        return wrong

    return property(read)


if __name__ == "__main__":
    how, *overrides = sys.argv[1:]
    for module, names in WRONG.items() if how in ("deleted", "wrong") else ():
        members = {name: changed(name, wrong, how) for name, wrong in names.items()}
        module.__class__ = type("Changed", (ModuleType,), members)

    import runner
    from runner.common.tensors import torch_compat

    workers_left = []
    for name, words in {
        "adamw": ["optimizer=adamw", "loader.workers=2"],
        "adam": ["optimizer=adam", "optimizer.weight_decay=0.1"],
        "sgd": ["optimizer=sgd", "optimizer.momentum=0.9"],
        "stream": ["data._target_=own.streams", "+model.outputs=3", "loader.workers=1"],
    }.items():
        runner.train([*overrides, *words, f"run.dir={how}/{name}"])
        workers_left += [child.cmdline() for child in psutil.Process().children()]
    checks = {
        name: item for name, item in vars(torch_compat).items() if hasattr(item, "cache_info")
    }
    del checks["_broadcast_coalesced"]  # It needs a group of processes.
    usable = {name: bool(check()) for name, check in checks.items()}
    print(json.dumps({"workers_left": workers_left, "usable": usable}))
