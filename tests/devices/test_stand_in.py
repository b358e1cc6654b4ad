"""Every built-in task and reader, on a stand-in device with CUDA's or MPS's rules, or a GPU."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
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
    for name, found in report.items():
        assert "error" not in found, f"{name}: {found['error']}"
        assert found["compared"] > 5
        assert found["different"] == {}, name
        allowed = MAY_WAIT.get(name, ())
        assert [at for at in found["waits"] if not any(a in at for a in allowed)] == [], name
        assert bool(found["waits"]) == bool(allowed), name


@pytest.mark.slow
@pytest.mark.needs("lightning")
def test_lightnings_hooks_get_host_batches_and_logging_waits_for_nothing(project):
    command = [sys.executable, HERE / "lightning_device_lab.py", "cuda"]
    printed = subprocess.check_output(command, env=project.env)
    there = ["standin"]
    assert json.loads(printed) == {"before": ["cpu"], "step": there, "logged": there, "waits": []}


def check_gpu(project, *words):
    command = [sys.executable, HERE.parents[1] / "scripts/check_gpu.py", *words]
    environment = project.env | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_check_gpu_fails_without_a_gpu_and_passes_on_the_stand_in(project):
    refused = check_gpu(project)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "There is no GPU" in refused.stderr

    done = check_gpu(project, "--stand-in", "tests", "differential")
    assert done.returncode == 0, done.stderr
    rows = [line.split(" | ") for line in done.stdout.splitlines()[2:]]
    assert [outcome for _, outcome, _ in rows] == ["passed", "passed"]
    assert " passed" in rows[0][2]
