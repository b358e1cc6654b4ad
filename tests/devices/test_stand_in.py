"""Every built-in task and reader, on a stand-in accelerator under CUDA's rules and under MPS's."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
# torch's CTC loss reads the lengths on the host, and MPS computes all of it there. A text batch is
# cut to its longest row, which transformers also looks for in the mask.
MAY_WAIT = {
    "ctc": ("ctc.py:process", "devices.py:map_tensors", "backward", ":engine"),
    "hf": ("model.py:_cut_padding", "packing.py:lengths", "masking_utils.py"),
}


@pytest.mark.slow
@pytest.mark.needs("tables", "language", "vision")
@pytest.mark.parametrize("rules", ["cuda", "mps"])
def test_a_device_gives_what_the_cpu_does_and_a_step_waits_for_nothing(project, rules):
    for name in ("table", "images", "text", "ctc", "hf"):
        shutil.copytree(HERE.parent / "stored/format-1" / name, name)
    subprocess.run([sys.executable, HERE / "device_lab.py", rules], check=True, env=project.env)
    report = project.read_json("report.json")

    assert "aren't class ids" in report.pop("fractions")
    assert "label is out of range" in report.pop("outside")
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
