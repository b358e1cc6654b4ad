"""Without torch's private APIs, or with broken ones, results stay the same."""

import ast
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import runner

HERE = Path(__file__).parent
PUBLIC = {"RUNNER_PUBLIC_TORCH": "1"}
OWN = ["model._target_=own.Net", "data._target_=own.Noisy", "task.ema=0.5", "loader.batch_size=8"]
OWN += ["trainer.epochs=2", "trainer.device=cpu", "hooks.log.every=2", "allow=[augmented_held_out]"]
CHECKS = {
    "_backward_engine",
    "fused_kernels",
    "_nll_loss_kernel",
    "_foreach_lerp",
    "_aten",
    "operator_watcher",
}


def train_all(folder, how, env=()):
    """What the script reports, and each run's weights, metrics and graph."""
    shutil.copy(HERE.parent / "own_code.py", folder / "own.py")
    env = os.environ | {"OMP_NUM_THREADS": "1", "RUNNER_PUBLIC_TORCH": "0", **dict(env)}
    env["RUNNER_CACHE"] = str(folder / "cache")
    command = [sys.executable, HERE / "changed_torch.py", how, *OWN]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout.splitlines()[-1])
    return report, {run.name: stored(run) for run in (folder / how).iterdir()}


def stored(run):
    from safetensors.numpy import load_file

    weights = load_file(run / "weights/last.safetensors")
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    graph = json.loads((run / "graph.json").read_text())
    return {
        "weights": {name: tensor.tobytes() for name, tensor in weights.items()},
        "metrics": [{k: v for k, v in row.items() if "/" in k or k == "step"} for row in rows],
        "graph": {key: graph[key] for key in ("operators", "layers", "macs", "parameters")},
    }


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    report, runs = train_all(tmp_path_factory.mktemp("intact"), "intact")
    # If this fails after an upgrade of torch, results are still right, but runs are slower.
    assert all(report["usable"].values()) and report["usable"].keys() > CHECKS, report
    assert len(runs) == 4 and not report["workers_left"]
    return runs


@pytest.mark.slow
@pytest.mark.parametrize("how", ["public", "deleted", "wrong"])
def test_training_gives_the_same_bits(tmp_path, expected, how):
    report, runs = train_all(tmp_path, how, PUBLIC if how == "public" else {})
    assert not any(report["usable"][name] for name in (*CHECKS, "_shutdown_workers"))
    assert report["workers_left"] == []
    assert runs == expected


@pytest.mark.slow
def test_two_processes_give_the_same_bits(project):
    shutil.copy(HERE.parent / "own_code.py", project.path / "own.py")
    for public in "01":
        project.env["RUNNER_PUBLIC_TORCH"] = public
        project.run("train", *OWN, "trainer.devices=2", f"run.dir=run{public}")
    assert stored(project.path / "run1") == stored(project.path / "run0")


@pytest.mark.slow
def test_the_summary_knows_less_but_nothing_wrong():
    code = """
import pytest, torch
from torch import nn
from runner.graph import summarize_call

square = torch.jit.CompilationUnit("def square(x):\\n    return x @ x.mT\\n").square

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.attention = nn.Linear(4, 4), nn.MultiheadAttention(4, 2)

    def forward(self, x):
        x = self.first(x).tanh()
        return square(self.attention(x, x, x)[0])

model = Net()
graph = summarize_call(model, torch.ones(3, 1, 4))
unknown = {"tanh": 1, "multi_head_attention_forward": 1, "torchscript": 1}
assert (graph["not_counted"], graph["macs"], graph["unused"]) == (unknown, 16, []), graph
scripted = nn.Sequential(torch.jit.script(nn.BatchNorm1d(2)))
with pytest.raises(NotImplementedError, match="TorchScript"):
    summarize_call(scripted, torch.ones(3, 2))
assert all(module.training for module in (*model.modules(), *scripted.modules()))
"""
    env = os.environ | PUBLIC
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_uses(source, members):
    """Private paths under `torch`, and reads of `members` from anything but `self`."""
    roots = torch_names(tree := ast.parse(source))
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", None)
            paths = [f"{module}.{a.name}" if module else a.name for a in node.names]
        elif isinstance(node, ast.Attribute):
            paths = [ast.unparse(node).partition("(")[0].partition("[")[0]]
            if node.attr in members and ast.unparse(node.value) not in ("self", "other", "super()"):
                yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("attr"):
            paths = []
            yield from (a.value for a in node.args if getattr(a, "value", None) in members)
        else:
            continue
        for root, *parts in (path.split(".") for path in paths):
            if root in roots and (any(map(is_private, parts)) or parts[:1] == ["ops"]):
                yield ".".join([root, *parts])


def torch_names(tree):
    """`torch`, and the names that a file imports from it."""
    return {"torch"} | {
        alias.asname or alias.name
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
        if (getattr(node, "module", None) or alias.name).split(".")[0] == "torch"
    }


@pytest.fixture(scope="module")
def members():
    """The private attributes of the torch objects that runner handles."""
    import torch

    module = torch.nn.Linear(1, 1)
    objects = [module, module.weight, module.state_dict(), torch.optim.Optimizer]
    objects += [torch.utils.data.DataLoader([]), torch.amp.GradScaler("cpu")]
    objects += [torch.utils.data.dataloader._MultiProcessingDataLoaderIter]
    names = {name for each in objects for name in dir(each) if is_private(name)}
    return names | {"_opt_called", "_orig_mod", "_concrete_type", "_last_lr", "_step_count"}


@pytest.mark.parametrize(
    "source",
    [
        "torch._C.x",
        "torch.ops.aten.add",
        "from torch import nn; nn.modules.loss._Loss",
        "import torch.distributed as dist; dist._broadcast_coalesced",
        "from torch.utils._pytree import tree_map",
        "weight._version",
        "getattr(model, '_parameters')",
    ],
)
def test_the_search_finds_private_uses(source, members):
    assert list(private_uses(source, members))


@pytest.mark.slow
def test_no_other_module_uses_a_private_api_of_torch(members):
    package = Path(runner.__file__).parent
    allowed = ("torch_compat.py", "compiled_step.py", "compiled_graph.py")
    files = [path for path in package.rglob("*.py") if path.name not in allowed]
    found = {
        f"{path.relative_to(package)}: {name}"
        for path in files
        for name in private_uses(path.read_text(encoding="utf-8"), members)
    }
    assert found == set()
