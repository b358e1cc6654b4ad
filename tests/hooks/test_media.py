"""Published pictures and texts: in the run's folder, the report and the trackers."""

import base64
import io
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import runner
from runner.common.artefacts import prepared
from runner.errors import DataError

HOOK = """
import torch
import runner

class Show(runner.Hook):
    def __init__(self, fail_at=None):
        self.fail_at = fail_at

    def on_step_end(self, trainer):
        step = trainer.counter.step
        trainer.publish("fake", {"kind": "image", "image": torch.full((1, 4, 6), step / 255)})
        trainer.publish("said", {"kind": "text", "text": f"<u>step {step}</u>"})
        if step == self.fail_at and not (flag := trainer.run.folder / "failed").exists():
            flag.touch()
            raise OSError("cut off")
"""
WORDS = ["hooks.show._target_=mine.Show", "trainer.steps=5", "run.dir=a"]
GREY = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10


def pixels(png):
    return np.asarray(Image.open(io.BytesIO(png)))


@pytest.mark.parametrize(
    "given",
    [
        {"image": GREY},
        {"image": torch.from_numpy(GREY)[None].double() / 255},
        {"image": torch.from_numpy(GREY)[None, None] / 127.5 - 1, "range": (-1, 1)},
        {"image": Image.fromarray(GREY)},
        {"data": GREY[..., None], "layout": "HWC"},
    ],
)
def test_every_form_of_a_picture_gives_its_pixels(given):
    assert (pixels(prepared("x", {"kind": "image", **given})["png"]) == GREY).all()


def test_a_batch_becomes_a_grid():
    batch = torch.arange(6, dtype=torch.uint8).view(6, 1, 1, 1).expand(6, 3, 5, 5)
    grid = pixels(prepared("x", {"kind": "image", "image": batch, "columns": 3})["png"])
    assert grid[::6, ::6, 0].tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"kind": "image", "image": torch.zeros(3, 8, 3)}, 'Add "layout"'),
        ({"kind": "image", "image": torch.zeros(8)}, "has no picture"),
        ({"kind": "text", "text": 3}, "has no text"),
        (torch.zeros(3, 8, 8), "give a dict"),
    ],
)
def test_what_cannot_be_shown_is_refused(given, message):
    with pytest.raises(DataError, match=message):
        prepared("x", given)


@pytest.mark.slow
def test_each_step_is_kept_once_across_a_resume_and_is_in_the_report(project):
    project.write("mine.py", HOOK)
    saving = ["hooks.checkpoint.unit=step", "hooks.checkpoint.every=2", "hooks.show.fail_at=4"]
    with pytest.raises(OSError, match="cut off"):
        runner.train([*WORDS, *saving], quiet=True)
    runner.resume("a", quiet=True)
    pictures = sorted(Path("a/artefacts/fake").iterdir())
    assert [pixels(path.read_bytes())[0, 0] for path in pictures] == [1, 2, 3, 4, 5]
    assert Path("a/artefacts/said/00000004.txt").read_text() == "<u>step 4</u>"
    project.run("report", "a", "--rows", "-o", "page.html")
    page = Path("page.html").read_text()
    assert all(base64.b64encode(path.read_bytes()).decode() in page for path in pictures)
    assert "&lt;u&gt;step 4" in page


@pytest.mark.slow
def test_trackers_get_every_step(project, monkeypatch):
    from mlflow import MlflowClient
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    project.write("mine.py", HOOK)
    project.env |= {f"WANDB_{name}_DIR": "w" for name in ("DATA", "CACHE", "CONFIG")}
    project.run("train", *WORDS, "loggers=[tensorboard,mlflow,wandb]", "loggers.wandb.mode=offline")
    events = EventAccumulator("a/tensorboard", {"images": 0, "tensors": 0}).Reload()
    shown = [(e.step, pixels(e.encoded_image_string).flat[0]) for e in events.Images("fake")]
    assert shown == [(step, step) for step in range(1, 6)]
    assert len(events.Tensors("said")) == 5
    for folder, pattern in (("mlruns", "*fake*.png"), ("a/wandb", "images/fake*.png")):
        found = {pixels(path.read_bytes()).flat[0] for path in Path(folder).rglob(pattern)}
        assert found == {1, 2, 3, 4, 5}, folder
    client = MlflowClient(f"sqlite:///{project.path / 'mlflow.db'}")
    [run] = client.search_runs([client.get_experiment_by_name("runner").experiment_id])
    assert run.info.status == "FINISHED"


@pytest.mark.slow
def test_a_failed_artefact_costs_only_itself(project, monkeypatch):
    from mlflow import MlflowClient

    def refuse(*_, **__):
        raise OSError("the bucket is full")

    project.write("mine.py", HOOK)
    monkeypatch.setattr(MlflowClient, "log_artifact", refuse)
    runner.train([*WORDS, "loggers=[mlflow]", "hooks.log.every=1"])
    assert len(re.findall("Warning: MLflow didn't get", Path("a/train.log").read_text())) == 1
    client = MlflowClient(f"sqlite:///{project.path / 'mlflow.db'}")
    [run] = client.search_runs([client.get_experiment_by_name("runner").experiment_id])
    assert run.info.status == "FINISHED"
    assert len(client.get_metric_history(run.info.run_id, "train/loss")) == 5


@pytest.mark.slow
def test_the_built_in_gan_learns_to_draw_digits(project):
    result = runner.train(["experiment=digits_gan", "run.dir=a"], quiet=True)
    assert result.metrics["samples/classes"] >= 9
    assert result.metrics["samples/score"] > 4  # It is 1 for noise, and at most 10.
    assert len(list(Path("a/artefacts/samples").iterdir())) == 16
