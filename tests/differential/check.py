"""Holds runner against a plain loop, and then against its own resume, eval and predict."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import runner
from tests.differential import drawn, plain_loop

models = []


def model(case_seed):
    """Keeps the model that trains, as a hook of ours would switch some fast paths off."""
    models.append(drawn.Net(case_seed))
    return models[-1]


def overrides(seed, device):
    case = drawn.draw(seed)
    words = [*drawn.LABELS[case.labels][1], f"model._target_={__name__}.model"]
    words += [f"data._target_={drawn.__name__}.data", f"model.case_seed={seed}"]
    words += [
        f"data.case_seed={seed}",
        f"optimizer._target_=torch.optim.{case.optimizer.split()[0]}",
    ]
    words += [f"++optimizer.{k}={v}" for k, v in drawn.OPTIMIZERS[case.optimizer].items()]
    words += [f"trainer.precision={case.precision}", f"trainer.accumulate={case.accumulate}"]
    words += [f"trainer.clip_norm={case.clip_norm or 'null'}", f"task.ema={case.ema or 'null'}"]
    words += ["loader.inputs=2"] * (case.sample == "two inputs")
    if case.decay:
        words += ["scheduler._target_=torch.optim.lr_scheduler.ExponentialLR"]
        words += [f"scheduler.gamma={case.decay}", "scheduler.unit=step"]
    return [*words, f"trainer.device={device}", "trainer.threads=1"]


def tensors_of(trained):
    state = trained.state_dict()
    return {
        k: v.to_dense() if torch.is_tensor(v) else torch.tensor(v["centre"])
        for k, v in state.items()
    }


def check(seed, folder, device="cpu"):
    case, words = drawn.draw(seed), overrides(seed, device)
    whole, cut = Path(folder, "whole"), Path(folder, "cut")
    models.clear()
    result = runner.train([*words, f"trainer.steps={case.steps}", f"run.dir={whole}"], quiet=True)
    trained = models[0]
    weights = tensors_of(trained)
    is_exact = case.precision == "fp32"

    if not case.is_random:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            expected = tensors_of(plain_loop.train(seed, device))
        torch.testing.assert_close(weights, expected, rtol=0, atol=2e-5 if is_exact else 5e-3)

    runner.train([*words, f"trainer.steps={case.stop}", f"run.dir={cut}"], quiet=True)
    models.clear()
    resumed = runner.resume(cut, [f"trainer.steps={case.steps}"], quiet=True)
    torch.testing.assert_close(tensors_of(models[0]), weights, rtol=0, atol=0)
    logged = {key: value for key, value in result.metrics.items() if key.startswith("val/")}
    assert {key: resumed.metrics[key] for key in logged} == logged

    evaluated = runner.evaluate(whole, split="val", weights="last", quiet=True).metrics
    assert {key: evaluated[key] for key in logged} == pytest.approx(
        logged, rel=1e-5 if is_exact else 0.1
    )
    if case.ema:
        return
    loss, output = plain_loop.evaluate(seed, trained, device)
    assert logged["val/loss"] == pytest.approx(loss, rel=1e-5 if is_exact else 5e-3)
    if case.sample in ("pair", "weighted") and is_exact:
        np.save(Path(folder, "new.npy"), drawn.tensors(case, 13, 2)[0])
        file = Path(folder, "predicted.jsonl")
        runner.predict(whole, Path(folder, "new.npy"), file, weights="last", quiet=True)
        rows = [json.loads(line) for line in file.read_text().splitlines()]
        predicted = [row["prediction"] for row in rows]
        np.testing.assert_allclose(
            np.ravel(predicted), _decisions(case, output).flatten(), atol=1e-5
        )


def _decisions(case, output):
    if case.labels == "numbers":
        return output
    if case.labels.startswith("one logit"):
        return (output > 0).long()
    return output.argmax(-1 if case.labels == "classes last" else 1)
