"""Where a shortcut or a guess could change a result. tests/differential combines many more."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_post_hook

import runner
from runner.common.findings import CheckError


@pytest.fixture
def train(project, capsys):
    """In the overrides, `=.name` is that of ordinary_code.py. Nothing may be warned of."""
    project.write("theirs.py", Path(__file__).with_name("ordinary_code.py").read_text())

    def run(text, folder="r"):
        words = text.replace("_=.", "_=theirs.").split()
        budget = [] if "trainer.steps" in text or "epochs" in text else ["trainer.epochs=2"]
        result = runner.train([*words, *budget, "trainer.device=cpu", f"run.dir={folder}"])
        said = " ".join(capsys.readouterr().err.split())
        assert "Warning" not in said, said
        return result

    return run


@pytest.mark.parametrize("text", ["./data", "train.bin", "os.getcwd"])
def test_text_with_a_dot_stays_text(project, train, text):
    project.write("train.py", "raise SystemExit('imported')")
    train(f"data._target_=.rooted data.folder={text}")
    assert sys.modules["theirs"].given == [text]


def test_an_optimizer_keeps_its_own_rate_until_one_is_set(train):
    words = "data._target_=.clouds optimizer._target_=.brisk"
    assert train(words).metrics["lr"] == 0.3
    assert train(f"{words} optimizer.lr=0.001", "set").metrics["lr"] == 0.001


def test_a_skipped_first_fp16_step_leaves_momentum_sound(project, train):
    words = "data=diabetes optimizer=sgd optimizer.momentum=0.9 optimizer.lr=0.003 trainer.steps=12"
    words += " trainer.precision=fp16 loader.batch_size=4"
    fused, plain = train(words), train(f"{words} optimizer.fused=false", "plain")
    assert fused.metrics["val/loss"] == pytest.approx(plain.metrics["val/loss"], rel=1e-3)


def test_the_average_of_bf16_weights_does_not_stall_and_global_hooks_see_each_step(train):
    train("data._target_=.clouds trainer.steps=1", "imports")
    history = sys.modules["theirs"].given
    hook = register_optimizer_step_post_hook(sys.modules["theirs"].keep_history)
    try:
        train("data._target_=.clouds model._target_=.narrow task.ema=0.999 optimizer.lr=0.02 "
              "trainer.steps=300 hooks.evaluate.every=300 hooks.checkpoint.every=300")  # fmt: skip
    finally:
        hook.remove()
    weights = [step[0] for step in history if step]
    assert len(weights) == 300
    expected = weights[0]
    for weight in weights[1:]:
        expected = expected.lerp(weight, 0.001)
    found = load_file("r/weights/last.safetensors")["weight"].float()
    torch.testing.assert_close(found, expected, rtol=0.01, atol=0.02)
    assert (expected - weights[0]).abs().max() > 0.2


@pytest.mark.parametrize("length", [7, 3])
def test_the_class_axis_is_the_same_for_training_predict_and_export(train, length):
    words = f"data._target_=.tracks data.length={length} model._target_=.tagger model.outputs=3"
    if length == 3:
        with pytest.raises(CheckError, match=r"task\.class_axis=1"):
            train(words, "unsure")
        words += " task.class_axis=1"
    train(words)
    state, x = load_file("r/weights/last.safetensors"), torch.randn(5, 3, length)
    logits = torch.conv1d(x, state["weight"], state["bias"])
    np.save("new.npy", x)
    runner.predict("r", "new.npy", "out.jsonl", weights="last", quiet=True)
    rows = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert [row["prediction"] for row in rows] == logits.argmax(1).tolist()
    runner.export("r", "out.pt2", predictions=True, weights="last", quiet=True)
    torch.testing.assert_close(torch.export.load("out.pt2").module()(x), logits.softmax(1))


@pytest.mark.parametrize("key", ["task.ignore_index", "task.loss.ignore_index"])
def test_void_labels_count_nowhere(train, key):
    result = train(f"data._target_=.tracks data.void=255 model._target_=.tagger {key}=255")
    state = load_file("r/weights/last.safetensors")
    x, y = sys.modules["theirs"].tracks(void=255)["val"].tensors
    logits = torch.conv1d(x, state["weight"], state["bias"])
    assert logits.shape[1] == 3
    right = (logits.argmax(1) == y)[y != 255].float().mean()
    assert result.metrics["val/accuracy"] == pytest.approx(float(right))


def test_a_batch_of_lists_counts_its_samples(train):
    words = "data._target_=.detections model._target_=.smoother task._target_=.MeanArea"
    assert train(f"{words} evaluators=[] hooks.summary=null").metrics["val/loss"] == pytest.approx(
        1111 / 4
    )


@pytest.mark.needs("language")
def test_labels_that_are_the_inputs_are_shifted(train):
    words = "data._target_=.noise_tokens model._target_=.Bigram task=language optimizer.lr=0.3"
    assert train(words).metrics["val/perplexity"] > 7.5
    assert "task.shift_labels" in Path("r/train.log").read_text()
    assert train(f"{words} task.shift_labels=false", "copy").metrics["val/perplexity"] < 2


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("data._target_=.clouds task._target_=.Ramp", "evaluate_batch"),
        ("data._target_=.clouds task._target_=.Ramp evaluators=[]", "evaluate_batch"),
        ("data._target_=.Jittered", "augmented_held_out"),
        ("data._target_=.curriculum scheduler=cosine trainer.epochs=3", "schedule"),
        (
            "data._target_=.windows model._target_=.smoother task=regression split.val=0",
            "batch_size",
        ),
    ],
)
def test_what_can_not_be_known_or_kept_stops_the_run(train, words, advice):
    with pytest.raises(CheckError, match=advice):
        train(words)


def test_epochs_follow_a_loader_whose_length_changes(train):
    assert train("data._target_=.curriculum trainer.epochs=3").steps == 4 + 2 + 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    ["task.loss.weight=[1,2,3]", "monitor.metric=val/nothing", "loader.collate=builtins.len"],
)
def test_a_dry_run_fails_as_the_run_would(project, train, fault):
    words = ["data._target_=theirs.clouds", "trainer.epochs=1", fault]
    dry, real = (project.run("train", *words, *flag, code=None) for flag in (["--dry-run"], []))
    assert dry.code == real.code != 0
    assert dry.err.splitlines()[0] in real.err


@pytest.mark.slow
def test_an_unguarded_script_has_workers_under_spawn(project, train):
    script = project.write(
        "script.py",
        "import multiprocessing, runner\n"
        "multiprocessing.set_start_method('spawn', force=True)\n"
        "words = ['data._target_=theirs.Jittered', 'loader.workers=1', 'trainer.epochs=1']\n"
        "words.append('allow=[augmented_held_out]')\n"
        "print('steps', runner.train(words, quiet=True).steps)\n",
    )
    ended = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert ended.stdout == "steps 1\n"
