"""runner export: a model file that loads without runner, checked against the model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from runner.common.files.atomic import FORMAT, refuse_foreign, to_json
from runner.common.files.locks import taking_turns
from runner.common.tensors import rng
from runner.data.preprocessing import InputLayer
from runner.display.board import settings_table
from runner.display.output import Output
from runner.errors import ConfigError, RunnerError, UserError, import_extra
from runner.experiment.model_files import TensorSpec
from runner.experiment.saved import SavedRun
from runner.inference import export_formats as formats
from runner.inference.export_formats import ExportError, Signature, TensorInfo
from runner.inference.inputs import ModelInputs, model_inputs, stored_preprocessing
from runner.inference.load import Trained, load
from runner.inference.output_files import checked_output
from runner.inference.reopen import Reopened
from runner.integrations.hf.export import export_hf
from runner.tasks import Decoder, batches
from runner.version import __version__

CHECKED_BATCHES = (1, 2, 7)
TOLERANCE = 1e-4
"""Of the largest output, or absolute where all are below 1."""
_NO_PREPROCESSING = {"steps": ["give the tensors as the run's own Dataset does"]}
_OF_A_DESCRIPTION = b'"model_format"'
Axes = dict[str, list[int]]
"""Some axes of each input, by its name."""


class _Exportable(nn.Module):
    """Tensors in by position, tensors out, so that loading needs none of the model's classes."""

    def __init__(
        self,
        model: nn.Module,
        inputs: ModelInputs,
        decoder: Decoder,
        predictions: bool,
        scale: InputLayer | None,
    ) -> None:
        super().__init__()
        self.model, self.decoder, self.predictions = model, decoder, predictions
        self.keywords = list(inputs.specs) if inputs.by_keyword else None
        self.specs, self.scale = inputs.specs, scale

    def example(self, rows: int, shorter: Axes | None = None) -> tuple[Tensor, ...]:
        inputs = _example(self.specs, rows, shorter)
        return tuple(map(self.scale.inverse, inputs)) if self.scale else inputs

    def outputs(self, *inputs: Tensor) -> dict[str, Tensor]:
        inputs = tuple(map(self.scale, inputs)) if self.scale else inputs
        given = inputs if self.keywords is None else dict(zip(self.keywords, inputs, strict=True))
        return self.decoder.exported(batches.call(self.model, given), self.predictions)

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        outputs = tuple(self.outputs(*inputs).values())
        return outputs if len(outputs) > 1 else outputs[0]


def export(
    opened: Reopened,
    output: Output,
    file: str | Path | None,
    form: str | None,
    weights: str | None,
    predictions: bool,
    adapter: bool = False,
) -> dict[str, object]:
    if adapter and (form or Path(file or "").suffix.lower().lstrip(".")) in formats.WRITERS:
        raise ConfigError("--adapter needs --format hf, which writes a folder.")
    if form == "hf" or (adapter and form is None):
        if predictions:
            raise ConfigError("--predictions needs --format pt2 or onnx.")
        return export_hf(opened, output, file, weights, adapter)
    may_mean_folder = bool(form is None and file and not Path(file).suffix)
    form = _format(form, file)
    path = checked_output(file or f"model.{form}", opened.run, formats.DESCRIPTION.encode())
    refuse_foreign(checked_output(f"{path}.json", opened.run, _OF_A_DESCRIPTION), _OF_A_DESCRIPTION)
    if not file:
        refuse_foreign(path, formats.DESCRIPTION.encode())
    for module in formats.REQUIRED_MODULES.get(form, ()):
        import_extra(module, form)
    config = opened.config.changed(
        {"trainer.channels_last": False, "loader.pack": False, "trainer.device": "cpu"}
    )
    trained = load(opened.run, config, weights)
    if problem := trained.task.make_decoder().export_problem:
        raise ConfigError(problem)
    if may_mean_folder and hasattr(trained.model, "save_pretrained"):
        output.note(f"{file} will be a pt2 file. For a folder for transformers, add --format hf.")
    inputs, preprocessing = model_inputs(trained, "runner export"), stored_preprocessing(trained)
    target_names = preprocessing.target_names if preprocessing else None
    decoder = trained.task.make_decoder(trained.inputs["classes"], target_names)
    scale = preprocessing.first_layer() if preprocessing else None
    model = _Exportable(trained.model, inputs, decoder, predictions, scale)
    model.eval().requires_grad_(False)
    # Besides the batch, the length of text may vary, and that of whatever a collate function pads.
    varies = (preprocessing and preprocessing.variable_length) or config.settings.loader.collate
    axes = {
        name: [1] if varies and spec["shape"][:1] > [1] else []
        for name, spec in inputs.specs.items()
    }
    with rng.fork_rng(0):
        example = model.example(3)
        outputs = model.outputs(*example)
        program, free = formats.capture(model, example, axes)
        signature = _signature(inputs.specs, free, outputs)
        description = describe(trained, form, signature, decoder, predictions)
        with staging(path, opened.run) as made:
            steps = preprocessing.export(made) if preprocessing else _NO_PREPROCESSING
            description["preprocessing"] = {"kind": trained.inputs["kind"], **steps}
            loaded = formats.WRITERS[form](program, signature, to_json(description), made)
            difference = _largest_difference(model, loaded, free)
            description["checked"] = {
                "batch_sizes": list(CHECKED_BATCHES),
                "largest_difference": difference,
            }
            Path(f"{made}.json").write_text(to_json(description) + "\n", encoding="utf-8")
    for note in trained.notes:
        output.note(note)
    summary = {
        "weights": trained.title,
        "takes": listed(signature["inputs"]),
        "gives": f"{listed(signature['outputs'])}\n{description['output_is']}",
        "checked": f"batches of {', '.join(map(str, CHECKED_BATCHES))}: "
        + (f"within {difference:.1e} of the model" if difference else "equal to the model"),
        "file": f"{path} ({path.stat().st_size / 1e6:,.2f} MB)",
        "description": f"{path}.json",
    }
    if form == "pt2":  # Named model.pt, it would be taken for a file of torch.load's.
        summary["load with"] = f"torch.export.load({str(path)!r}).module()"
    output.show(settings_table("Export", summary))
    return description | {"dir": str(opened.run.folder.path), "output": str(path.absolute())}


@contextmanager
def staging(path: Path, run: SavedRun) -> Iterator[Path]:
    """Where to write the file. It takes its place, with any beside it, if nothing has failed."""
    with formats.scratch_folder(path, run) as scratch:
        yield (made := scratch / path.name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with taking_turns(path.parent):  # Or one's model could get another's description.
            files = sorted(scratch.iterdir(), key=made.__eq__)  # The model is last.
            for each in files[:-1] if not Path(f"{path}.json").exists() else ():
                refuse_foreign(path.with_name(each.name), _OF_A_DESCRIPTION)
            for each in files:
                each.replace(path.with_name(each.name))


def _format(form: str | None, file: str | Path | None) -> str:
    suffix = Path(file or "").suffix.lower().lstrip(".")
    if form is None:
        return suffix if suffix in formats.WRITERS else "pt2"
    if form not in formats.WRITERS:
        raise ConfigError(f"The format must be pt2, onnx or hf, not {form!r}.")
    if suffix in formats.WRITERS and suffix != form:
        raise UserError(f"--format is {form}, but {file} ends in .{suffix}. Make them agree.")
    return form


def _example(
    specs: dict[str, TensorSpec], rows: int, shorter: Axes | None = None
) -> tuple[Tensor, ...]:
    """Random values in the range of the training data. `shorter` has the axes to cut by half."""
    tensors = []
    for name, spec in specs.items():
        shape, dtype = [rows, *spec["shape"]], getattr(torch, spec["dtype"])
        for axis in (shorter or {}).get(name, ()):
            shape[axis] = max(2, shape[axis] // 2)
        low, high = spec.get("range", (0, 1))
        if name == "attention_mask" and len(shape) == 2:
            lengths = torch.linspace(shape[1], 1, rows).unsqueeze(1)
            values = torch.arange(shape[1]) < lengths
        elif dtype.is_floating_point or dtype.is_complex:
            values = low + (high - low) * torch.rand(shape)
        else:
            values = torch.randint(int(low), int(high) + 1, shape)
        tensors.append(values.to(dtype))
    return tuple(tensors)


def _as_tuple(output: Sequence[Tensor] | Tensor) -> tuple[Tensor, ...]:
    return (output,) if isinstance(output, Tensor) else tuple(output)


def check_tolerance(apart: float, largest_output: float, rows: int) -> None:
    if not apart <= TOLERANCE * max(1.0, largest_output):
        raise ExportError(
            f"for a batch of {rows}, the file's outputs are up to {apart:.3g} off the model's. "
            "The model may be random, or keep state, in evaluation mode"
        )


def _largest_difference(model: _Exportable, exported: formats.Runnable, free: Axes) -> float:
    """Between the model and its file, on random batches. Above the tolerance, it is an error."""
    largest = 0.0
    for rows in CHECKED_BATCHES:
        inputs = model.example(rows, free if rows == 2 else None)
        wanted = _as_tuple(model(*(tensor.clone() for tensor in inputs)))
        try:
            found = _as_tuple(exported(*inputs))
        except Exception as error:
            reason = formats.first_line(error)
            raise ExportError(f"it fails on a batch of {rows}: {reason}") from error
        for ours, theirs in zip(wanted, found, strict=True):
            if ours.shape != theirs.shape:
                shapes = f"{tuple(theirs.shape)}, not {tuple(ours.shape)}"
                raise ExportError(f"for a batch of {rows}, the file's output has shape {shapes}")
            if ours.isnan().any():
                raise RunnerError(
                    "The model gives NaN for random inputs, so no export can be checked."
                )
            apart = torch.where(ours == theirs, 0, ours.double() - theirs.double()).abs().max()
            scale = ours.double().nan_to_num(0, 0, 0).abs().max().item()
            check_tolerance(apart.item(), scale, rows)
            largest = max(largest, apart.item())
    return largest


def _signature(specs: dict[str, TensorSpec], free: Axes, outputs: dict[str, Tensor]) -> Signature:
    def info(name: str, shape: Sequence[int], dtype: str, lengths: list[int]) -> TensorInfo:
        sizes = ("length" if axis in lengths else size for axis, size in enumerate(shape, 1))
        return {"name": name, "shape": ["batch", *sizes], "dtype": dtype.removeprefix("torch.")}

    varies = any(free.values())
    return {
        "inputs": [info(name, s["shape"], s["dtype"], free[name]) for name, s in specs.items()],
        "outputs": [
            info(name, t.shape[1:], str(t.dtype), [1] if varies and t.dim() > 2 else [])
            for name, t in outputs.items()
        ],
    }


def describe(
    trained: Trained, form: str, signature: Signature, decoder: Decoder, predictions: bool
) -> dict[str, object]:
    output_is = trained.task.output_meaning or decoder.output_is
    return {
        "format": FORMAT,
        "model_format": form,
        "versions": {"runner": __version__, "torch": torch.__version__},
        "run": trained.run.record["id"],
        "weights": trained.weights,
        "step": trained.step,
        "task": str(trained.task.targets),
        **signature,
        "output_is": decoder.prediction_is if predictions else output_is,
        "classes": decoder.classes,
        "targets": decoder.target_names,
        **decoder.constants(predictions),
    }


def listed(tensors: list[TensorInfo]) -> str:
    return "\n".join(
        f"{t['name']}: {t['dtype']} ({', '.join(map(str, t['shape']))})" for t in tensors
    )
