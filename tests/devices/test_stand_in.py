"""Every built-in task and reader, on a stand-in device with CUDA's or MPS's rules, or a GPU."""

import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
SCRIPT = str(HERE.parents[1] / "scripts/check_gpu.py")
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
# torch's CTC loss reads the lengths on the host, and MPS computes all of it there. A text batch is
# cut to its longest row, which transformers also looks for in the mask.
MAY_WAIT = {
    "ctc": ("ctc.py:process", "devices.py:map_tensors", "backward", ":engine"),
    "hf": ("model.py:_cut_padding", "packing.py:lengths", "masking_utils.py"),
}


@pytest.mark.slow
@pytest.mark.needs("tables", "language", "vision")
@pytest.mark.parametrize("rules", ["cuda", "mps", pytest.param("real", marks=NEEDS_GPU)])
def test_a_device_gives_what_the_cpu_does_and_a_step_waits_for_nothing(project, rules):
    for name in ("table", "images", "text", "ctc", "hf"):
        shutil.copytree(HERE.parent / "stored/format-1" / name, name)
    subprocess.run([sys.executable, HERE / "device_lab.py", rules], check=True, env=project.env)
    report = project.read_json("report.json")

    assert "aren't class ids" in report.pop("fractions")
    assert "label is out of range" in report.pop("outside")
    assert report.pop("skips overflow")
    faults = {name: found for name, found in report.items() if not is_right(name, **found)}
    assert not faults, json.dumps(faults, indent=1)  # All at once, as a GPU's time is short.


def is_right(name, compared=0, different=(), waits=(), error=None):
    allowed = MAY_WAIT.get(name, ())
    are_allowed = all(any(place in wait for place in allowed) for wait in waits)
    return compared > 5 and not different and are_allowed and bool(waits) == bool(allowed)


@pytest.mark.slow
@pytest.mark.needs("lightning")
def test_lightnings_hooks_get_host_batches_and_logging_waits_for_nothing(project):
    command = [sys.executable, HERE / "lightning_device_lab.py", "cuda"]
    printed = subprocess.check_output(command, env=project.env)
    there = ["standin"]
    assert json.loads(printed) == {"before": ["cpu"], "step": there, "logged": there, "waits": []}


def test_check_gpu_names_a_missing_gpu_or_package(monkeypatch):
    monkeypatch.setattr(sys, "argv", [SCRIPT])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="There is no GPU"):
        runpy.run_path(SCRIPT, run_name="__main__")
    bare = subprocess.run([sys.executable, "-IS", SCRIPT], capture_output=True, text=True)
    assert re.search("lacks packages.* hydra-core .* pytest\n", bare.stderr)


@pytest.mark.slow
def test_check_gpu_passes_on_the_stand_in(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [SCRIPT, "--stand-in", "tests"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert runpy.run_path(SCRIPT)["main"]() == 0
    assert re.search(r"Device tests \| passed \| \d+ passed", capsys.readouterr().out)
