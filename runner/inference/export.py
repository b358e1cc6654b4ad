"""runner export: a model file that loads without runner, checked against the model."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from runner.common import rng
from runner.common.files import FORMAT, to_json, writing
from runner.display.output import Output
from runner.display.tables import settings_table
from runner.errors import ConfigError, RunnerError, UserError
from runner.experiment.pretrained import pretrained_folder
from runner.inference.export_formats import (
    FORMATS,
    ExportError,
    Runnable,
    capture,
    first_line,
)
from runner.inference.inputs import named_inputs, takes_keywords
from runner.inference.load import Trained, load
from runner.inference.prediction_columns import target_names
from runner.inference.reopen import Reopened, checked_output
from runner.tasks import CTC, batches
from runner.version import __version__

CHECKED_BATCHES = (1, 2, 7)
TOLERANCE = 1e-4
"""Of the largest output, or absolute where all are below 1."""
_READINGS = {
    "classification": "logits. Softmax over the classes gives probabilities, and the place of the "
    "largest is the label's place in `classes`. A single logit is that of the second class",
    "multilabel": "logits. Sigmoid gives the probability of each label in `classes`",
    "language": "logits (batch, length, vocabulary) of the token after each position",
    "ctc": "logits (batch, frames, tokens). Take the largest in each of a row's first `lengths` "
    "frames, merge repeats, drop `blank`, and look the rest up in `classes`",
    "regression": "a value for each target. output * std + mean is in the target's own units",
}
_FINISHED_READINGS = {
    "classification": "the probability of each of `classes`",
    "multilabel": "the probability of each label in `classes`",
    "language": "probabilities (batch, length, vocabulary) of the token after each position",
    "ctc": _READINGS["ctc"].replace("logits", "probabilities"),
    "regression": "a value for each target, in the target's own units",
}


class Plain(nn.Module):
    """Tensors in by position, tensors out, so that loading needs none of the model's classes."""

    def __init__(self, trained: Trained, names: list[str], predictions: bool) -> None:
        super().__init__()
        self.model, self.task = trained.model, trained.task
        self.keywords = names if takes_keywords(trained) else None
        self.predictions = predictions

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        given = inputs if self.keywords is None else dict(zip(self.keywords, inputs, strict=True))
        output = batches.call(self.model, given)
        main = (
            self.task.predict(output).float() if self.predictions else batches.main_output(output)
        )
        return (main, self.task.frames(output)[1]) if isinstance(self.task, CTC) else main


def export(
    opened: Reopened,
    output: Output,
    file: str | Path | None,
    form: str | None,
    weights: str | None,
    predictions: bool,
) -> dict[str, Any]:
    form = _format(form, file)
    path = checked_output(file or f"model.{form}", opened.run)
    checked_output(f"{path}.json", opened.run)
    FORMATS[form].require()
    config = opened.config.changed({"trainer.channels_last": False})
    trained = load(opened.run, config, weights, "cpu")
    with rng.fork_rng(0):
        entries = named_inputs(trained, "runner export")
        model = Plain(trained, list(entries), predictions).eval().requires_grad_(False)
        example = _example(entries, 3)
        outputs = _as_tuple(model(*example))
        program, free = capture(model, example, _varying_axes(trained, entries))
        description = _describe(trained, form, entries, free, outputs, predictions, path)
        with writing(path):
            parent = next(folder for folder in path.absolute().parents if folder.exists())
            with tempfile.TemporaryDirectory(prefix=".export-", dir=parent) as scratch:
                made = Path(scratch, path.name)
                exported = FORMATS[form].write(program, example, description, made)
                description["checked"] = _check(model, exported, entries, free)
                _write_companions(trained, description, made)
                path.parent.mkdir(parents=True, exist_ok=True)
                for each in sorted(Path(scratch).iterdir(), key=made.__eq__):
                    each.replace(path.with_name(each.name))
    for note in trained.notes:
        output.note(note)
    output.show(settings_table("Export", _summary(trained, description, path)))
    return description | {"dir": str(opened.run.folder.path), "output": str(path.absolute())}


def _format(form: str | None, file: str | Path | None) -> str:
    suffix = Path(file or "").suffix.lower().lstrip(".")
    if form is None:
        return suffix if suffix in FORMATS else "pt2"
    if form not in FORMATS:
        raise ConfigError(f"The format must be pt2 or onnx, not {form!r}.")
    if suffix in FORMATS and suffix != form:
        raise UserError(f"--format is {form}, but {file} ends in .{suffix}. Make them agree.")
    return form


def _example(
    entries: dict[str, dict[str, Any]], rows: int, shorter: dict[str, list[int]] | None = None
) -> tuple[Tensor, ...]:
    """Random values in the range of the training data. `shorter` has the axes to cut by half."""
    tensors = []
    for name, entry in entries.items():
        shape, dtype = [rows, *entry["shape"]], getattr(torch, entry["dtype"])
        for axis in (shorter or {}).get(name, ()):
            shape[axis] = max(2, shape[axis] // 2)
        low, high = entry.get("range", (0, 1))
        if name == "attention_mask" and len(shape) == 2:
            lengths = torch.linspace(shape[1], 1, rows).unsqueeze(1)
            values = torch.arange(shape[1]) < lengths
        elif dtype.is_floating_point or dtype.is_complex:
            values = low + (high - low) * torch.rand(shape)
        else:
            values = torch.randint(int(low), int(high) + 1, shape)
        tensors.append(values.to(dtype))
    return tuple(tensors)


def _varying_axes(trained: Trained, entries: dict[str, dict[str, Any]]) -> dict[str, list[int]]:
    """Besides the batch: the length of text, and of whatever a collate function pads."""
    varies = trained.inputs["kind"] in ("text", "tokens") or trained.config["loader.collate"]
    return {
        name: [1] if varies and entry["shape"][:1] > [1] else [] for name, entry in entries.items()
    }


def _as_tuple(output: Any) -> tuple[Tensor, ...]:
    return tuple(output) if isinstance(output, tuple | list) else (output,)


def _check(
    model: Plain, exported: Runnable, entries: dict[str, Any], free: dict[str, list[int]]
) -> dict[str, Any]:
    largest = 0.0
    for rows in CHECKED_BATCHES:
        inputs = _example(entries, rows, free if rows == 2 else None)
        wanted = _as_tuple(model(*(tensor.clone() for tensor in inputs)))
        try:
            found = _as_tuple(exported(*inputs))
        except Exception as error:
            raise ExportError(f"it fails on a batch of {rows}: {first_line(error)}") from error
        for ours, theirs in zip(wanted, found, strict=True):
            if ours.shape != theirs.shape:
                shapes = f"{tuple(theirs.shape)}, not {tuple(ours.shape)}"
                raise ExportError(f"for a batch of {rows}, the file's output has shape {shapes}")
            if ours.isnan().any():
                raise RunnerError(
                    "The model gives NaN for random inputs, so no export can be checked."
                )
            apart = (
                torch.where(ours == theirs, 0, ours.double() - theirs.double()).abs().max().item()
            )
            if not apart <= TOLERANCE * max(
                1.0, ours.double().nan_to_num(0, 0, 0).abs().max().item()
            ):
                raise ExportError(
                    f"for a batch of {rows}, the file's outputs are up to {apart:.3g} off the "
                    "model's. The model may be random, or keep state, in evaluation mode"
                )
            largest = max(largest, apart)
    return {"batch_sizes": list(CHECKED_BATCHES), "largest_difference": largest}


def _describe(
    trained: Trained,
    form: str,
    entries: dict[str, dict[str, Any]],
    free: dict[str, list[int]],
    outputs: tuple[Tensor, ...],
    predictions: bool,
    path: Path,
) -> dict[str, Any]:
    task, known = trained.task, trained.inputs
    inputs = []
    for name, entry in entries.items():
        sizes = ["length" if n in free[name] else size for n, size in enumerate(entry["shape"], 1)]
        inputs.append({"name": name, "shape": ["batch", *sizes], "dtype": entry["dtype"]})
    readings = _FINISHED_READINGS if predictions else _READINGS
    meaning = readings.get(
        task.kind, "what the task predicts" if predictions else "the model's output"
    )
    results = []
    for name, tensor in zip(("output", "lengths"), outputs, strict=False):
        sizes = list(tensor.shape[1:])
        if tensor.dim() > 2 and any(free.values()):
            sizes[0] = "length"
        dtype = str(tensor.dtype).removeprefix("torch.")
        results.append({"name": name, "shape": ["batch", *sizes], "dtype": dtype})
    description = {
        "format": FORMAT,
        "model_format": form,
        "versions": {"runner": __version__, "torch": torch.__version__},
        "run": trained.run.record["id"],
        "weights": trained.weights,
        "step": trained.step,
        "task": task.kind,
        "inputs": inputs,
        "outputs": results,
        "output_is": meaning,
        "classes": known["classes"],
        "targets": target_names(trained),
    }
    if task.kind == "regression" and not predictions:
        mean, std = getattr(task, "mean", None), getattr(task, "std", None)
        scaled = mean is not None and std is not None
        description["mean"] = torch.as_tensor(mean).tolist() if scaled else [0.0]
        description["std"] = torch.as_tensor(std).tolist() if scaled else [1.0]
    if isinstance(task, CTC):
        description["blank"] = task.blank
    steps = known["settings"] or {"steps": ["give the tensors as the run's own Dataset does"]}
    if known["kind"] == "tokens":
        steps = steps | {"tokenizer": f"{path.name}.tokenizer.json"}
    return description | {"preprocessing": {"kind": known["kind"]} | steps}


def _write_companions(trained: Trained, description: dict[str, Any], made: Path) -> None:
    Path(f"{made}.json").write_text(to_json(description) + "\n", encoding="utf-8")
    if trained.inputs["kind"] == "tokens":
        tokenizer = pretrained_folder(trained.run.folder) / "tokenizer.json"
        shutil.copyfile(tokenizer, made.with_name(description["preprocessing"]["tokenizer"]))


def _summary(trained: Trained, description: dict[str, Any], path: Path) -> dict[str, Any]:
    def tensors(entries: list[dict[str, Any]]) -> str:
        return "\n".join(
            f"{e['name']}: {e['dtype']} ({', '.join(map(str, e['shape']))})" for e in entries
        )

    apart = description["checked"]["largest_difference"]
    return {
        "weights": trained.title,
        "takes": tensors(description["inputs"]),
        "gives": f"{tensors(description['outputs'])}\n{description['output_is']}",
        "checked": f"batches of {', '.join(map(str, CHECKED_BATCHES))}: "
        + (f"within {apart:.1e} of the model" if apart else "equal to the model"),
        "file": f"{path} ({path.stat().st_size / 1e6:,.2f} MB)",
        "description": f"{path}.json",
    }
