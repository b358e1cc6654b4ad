"""runner export as pt2 or ONNX: the model's graph in a file that loads without runner."""

import io
import logging
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, cast

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from runner.common import plugins
from runner.common.failures import user_frames
from runner.common.files.json_files import FORMAT, to_json
from runner.common.files.paths import refuse_foreign
from runner.common.tensors import rng
from runner.common.types import ModelOutput
from runner.display.board import settings_table
from runner.display.output import Output
from runner.errors import ConfigError, RunnerError, UserError, import_extra
from runner.experiment.model_files import TensorSpec
from runner.experiment.saved import SavedRun
from runner.inference.averaging import (
    load_members,
    mean_output,
    refusal,
    require_mean_output,
    weights_title,
)
from runner.inference.exporters import Exporter, format_by_suffix
from runner.inference.load import Trained
from runner.inference.output_files import DESCRIPTION_MARK, checked_output, staging
from runner.inference.reopen import Reopened
from runner.tasks import Decoder, batches
from runner.version import __version__

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer
    from onnxruntime import InferenceSession
    from onnxscript.ir import SymbolicDim

Runnable = Callable[..., Sequence[Tensor] | Tensor]
DESCRIPTION = "runner.json"
"""The name under which an exported file holds its JSON description."""
CHECKED_BATCHES = (1, 2, 7)
TOLERANCE = 1e-4
"""The export's allowed error: relative to the largest output, or absolute if that is below 1."""
PLAIN_CPU = {"trainer.channels_last": False, "loader.pack": False, "trainer.device": "cpu"}
"""The settings that a model is built with for its graph to be captured."""
_NO_PREPROCESSING = {"steps": ["give the tensors as the run's own Dataset does"]}
Axes = dict[str, list[int]]
"""Some axes of each input, by its name."""


class TensorInfo(TypedDict):
    name: str
    shape: list[int | str]
    """An axis of any size has a name, such as `batch`."""
    dtype: str


class Signature(TypedDict):
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]


class ExportError(RunnerError):
    def __init__(self, reason: str, advice: str = "") -> None:
        ending = f"{advice} Nothing was written.".lstrip()
        super().__init__(f"The model can't be exported: {reason.rstrip('.')}.\n{ending}")


class GraphExporter(Exporter):
    """A file made from the model's graph. It is kept only if it gives the model's outputs."""

    writes_file = True
    averages_folds = True

    @abstractmethod
    def write(
        self, program: ExportedProgram, signature: Signature, about: str, path: Path
    ) -> Runnable:
        """Write the file, and return the model as it loads from there, to be checked.

        `about` is the description as JSON. Keep it in the file, under the name `DESCRIPTION`.
        """

    @classmethod
    def require_libraries(cls) -> None:
        """Raise, before any work is done, if a library that `write` needs is not installed."""

    def load_hint(self, path: Path) -> str | None:
        """A line of code that opens the file, for the summary."""
        return None

    def export(self, opened: Reopened, output: Output) -> dict[str, object]:
        options, path = self.options, self._checked_path(opened.run)
        for fold in opened.folds:
            self._checked_path(fold.run)
        self.require_libraries()
        trained, *folds = members = load_members(opened, PLAIN_CPU)
        decoder = trained.make_decoder()
        if decoder.export_problem:
            raise ConfigError(decoder.export_problem)
        may_mean_folder = options.format is None and options.file and not options.suffix
        if may_mean_folder and hasattr(trained.model, "save_pretrained"):
            advice = "For a folder for transformers, add --format hf."
            output.note(f"{options.file} will be a pt2 file. {advice}")
        model = _Exportable(trained, decoder, options.predictions)
        model.others.extend(_Exportable(each, each.make_decoder(), True) for each in folds)
        model.eval().requires_grad_(False)
        with rng.fork_rng(0):
            example = model.example(3, {})
            if folds:
                _require_same_inputs(members)
                require_mean_output(trained, decoder, model.own_output(*example))
            outputs = model.outputs(*example)
            program, free = capture(model, example, model.varying)
            signature = _signature(model.specs, free, outputs)
            description = describe(trained, self.name, signature, decoder, options.predictions)
            if folds:
                description["averaged"] = [each.run.record["id"] for each in members]
            with staging(path, opened.run) as made:
                reader = trained.preprocessing
                steps = reader.export(made) if reader else _NO_PREPROCESSING
                description["preprocessing"] = {"kind": trained.inputs["kind"], **steps}
                loaded = self.write(program, signature, to_json(description), made)
                difference = _largest_difference(model, loaded, free)
                sizes = list(CHECKED_BATCHES)
                description["checked"] = {"batch_sizes": sizes, "largest_difference": difference}
                Path(f"{made}.json").write_text(to_json(description) + "\n", encoding="utf-8")
        trained.show_notes(output)
        summary = {
            "weights": weights_title(members),
            "takes": listed(signature["inputs"]),
            "gives": f"{listed(signature['outputs'])}\n{description['output_is']}",
            "checked": f"batches of {', '.join(map(str, CHECKED_BATCHES))}: "
            + (f"within {difference:.1e} of the model" if difference else "equal to the model"),
            "file": f"{path} ({path.stat().st_size / 1e6:,.2f} MB)",
            "description": f"{path}.json",
        }
        if hint := self.load_hint(path):
            summary["load with"] = hint
        output.show(settings_table("Export", summary))
        return description | {"dir": str(opened.run.folder.path), "output": str(path.absolute())}

    def _checked_path(self, run: SavedRun) -> Path:
        file, mark = self.options.file, DESCRIPTION.encode()
        if (suffix := format_by_suffix(self.options)) not in (None, self.name):
            raise UserError(
                f"--format is {self.name}, but {file} ends in .{suffix}. Make them agree."
            )
        path = checked_output(file or f"model.{self.name}", run, mark)
        refuse_foreign(checked_output(f"{path}.json", run, DESCRIPTION_MARK), DESCRIPTION_MARK)
        if not file:
            refuse_foreign(path, mark)
        return path


class Pt2Exporter(GraphExporter):
    def write(
        self, program: ExportedProgram, signature: Signature, about: str, path: Path
    ) -> Runnable:
        with silenced():
            with _ErrorKeepingFile(path, "wb") as written:
                torch.export.save(program, written, extra_files={DESCRIPTION: about})
            if written.error:
                raise written.error
            with path.open("rb") as file:
                return torch.export.load(file).module()

    def load_hint(self, path: Path) -> str:
        """Name the loader, as a user would otherwise try torch.load on a file named model.pt."""
        return f"torch.export.load({str(path)!r}).module()"


class OnnxExporter(GraphExporter):
    @classmethod
    def require_libraries(cls) -> None:
        for module in ("onnx", "onnxscript", "onnxruntime"):
            import_extra(module, "onnx")

    def write(
        self, program: ExportedProgram, signature: Signature, about: str, path: Path
    ) -> Runnable:
        names = [info["name"] for info in signature["inputs"]]
        outputs = [info["name"] for info in signature["outputs"]]
        try:
            with silenced():
                made = torch.onnx.export(
                    program, input_names=names, output_names=outputs, verbose=False
                )
                assert made is not None
                for value in (each for node in made.model.graph for each in node.outputs):
                    if value.name in (*names, *outputs) and not value.is_graph_output():
                        value.name = f"{value.name}.inner"  # torch names values after operators.
                pairs = zip(made.model.graph.inputs, signature["inputs"], strict=True)
                axes: dict[str | SymbolicDim, str] = {
                    str(size): name
                    for value, info in pairs
                    for size, name in zip(value.shape or (), info["shape"], strict=True)
                    if isinstance(name, str) and not isinstance(size, int)
                }
                made.rename_axes(axes)
                made.model.metadata_props[DESCRIPTION] = about
                made.save(path)  # Weights beyond ONNX's 2 GB go into a second file.
                session = onnx_session(str(path))
        except OSError:
            raise
        except Exception as error:
            raise ExportError(first_line(error), "Try --format pt2.") from error

        def run(*inputs: Tensor) -> list[Tensor]:
            feed = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
            return [torch.from_numpy(array) for array in session.run(outputs, feed)]

        return run


def capture(
    model: nn.Module, example: tuple[Tensor, ...], varying: Axes
) -> tuple[ExportedProgram, Axes]:
    """The graph for any batch size, and which of the `varying` axes it leaves free."""
    shapes = tuple({0: Dim.AUTO} | dict.fromkeys(axes, Dim.AUTO) for axes in varying.values())

    def attempt(strict: bool) -> tuple[ExportedProgram, list[list[bool]]]:
        with silenced():
            program = torch.export.export(model, example, dynamic_shapes=(shapes,), strict=strict)
        names = program.graph_signature.user_inputs
        inputs = [node.meta["val"] for node in program.graph.nodes if node.name in names]
        return program, [list(map(_is_free, tensor.shape)) for tensor in inputs]

    try:
        program, free = attempt(strict=False)
    except Exception as error:
        raise _capture_error(error) from error
    if not all(axes[0] for axes in free):
        with suppress(Exception):  # Tracing the bytecode keeps len(x) from becoming a constant.
            program, free = attempt(strict=True)
    if not all(axes[0] for axes in free):
        raise ExportError(
            "its code fixes the batch size",
            "Take sizes from x.shape, and use no Python loop over a batch's rows.",
        )
    pairs = zip(varying.items(), free, strict=True)
    return program, {name: [a for a in axes if is_free[a]] for (name, axes), is_free in pairs}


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
    lines = (f"{t['name']}: {t['dtype']} ({', '.join(map(str, t['shape']))})" for t in tensors)
    return "\n".join(lines)


def check_tolerance(apart: float, largest_output: float, rows: int) -> None:
    if not apart <= TOLERANCE * max(1.0, largest_output):
        raise ExportError(
            f"for a batch of {rows}, the file's outputs are up to {apart:.3g} off the model's. "
            "The model may be random, or keep state, in evaluation mode"
        )


def onnx_session(model: str | bytes) -> "InferenceSession":
    """A quiet ONNX Runtime session on the CPU. `model` is a file's name, or its content."""
    runtime = import_extra("onnxruntime", "onnx")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    try:
        return runtime.InferenceSession(model, options, ["CPUExecutionProvider"])
    except Exception as error:
        raise ExportError(first_line(error)) from error


def first_line(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


@contextmanager
def silenced() -> Iterator[None]:
    """Silence logs, warnings and prints: torch's exporters dump whole graphs and debug notes."""
    level, sink = logging.root.manager.disable, io.StringIO()
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(sink), redirect_stdout(sink):
            yield
    finally:
        logging.disable(level)


class _Exportable(nn.Module):
    """Wraps the model to take and return plain tensors, so loading needs none of its classes."""

    def __init__(self, trained: Trained, decoder: Decoder, predictions: bool) -> None:
        super().__init__()
        self.model, self.decoder, self.predictions = trained.model, decoder, predictions
        self.specs, by_keyword = trained.model_inputs("runner export")
        self.keywords = list(self.specs) if by_keyword else None
        self.others = nn.ModuleList()
        """The other folds, whose predictions are averaged with this model's."""
        reader = trained.preprocessing
        self.scale = reader.first_layer() if reader else None
        # Besides the batch size, the length of text may vary, and so may what `collate` pads.
        varies = (reader and reader.variable_length) or trained.config.settings.loader.collate
        self.varying = {
            name: [1] if varies and spec["shape"][:1] > [1] else []
            for name, spec in self.specs.items()
        }

    def example(self, rows: int, shorter: Axes) -> tuple[Tensor, ...]:
        """Random inputs. `shorter` has the axes to cut by half."""
        inputs = [random_input(name, spec, rows, shorter) for name, spec in self.specs.items()]
        return tuple(map(self.scale.inverse, inputs) if self.scale else inputs)

    def own_output(self, *inputs: Tensor) -> ModelOutput:
        inputs = tuple(map(self.scale, inputs)) if self.scale else inputs
        given = inputs if self.keywords is None else dict(zip(self.keywords, inputs, strict=True))
        return batches.call(self.model, given)

    def outputs(self, *inputs: Tensor) -> dict[str, Tensor]:
        others = [
            fold.decoder.task.predict(fold.own_output(*map(torch.clone, inputs)))
            for fold in cast("Sequence[_Exportable]", self.others)
        ]
        output = self.own_output(*inputs)
        output = mean_output(self.decoder, output, others) if others else output
        return self.decoder.exported(output, self.predictions)

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        outputs = tuple(self.outputs(*inputs).values())
        return outputs if len(outputs) > 1 else outputs[0]


def _require_same_inputs(members: Sequence[Trained]) -> None:
    """Raise unless the folds take the same tensors. A scaling may differ if the file holds it."""
    readers = [each.preprocessing for each in members]
    if all(reader and reader.first_layer() for reader in readers):
        return
    if any(each.inputs["settings"] != members[0].inputs["settings"] for each in members):
        problem = "Each has its own preprocessing, so they can't share this file's inputs."
        raise refusal(members[0].opened, f"{problem} For a table, --raw exports their mean.")


def _is_free(size: object) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def _capture_error(error: Exception) -> ExportError:
    last = user_frames(error)[-1:]
    where = "".join(f"\nAt {frame.filename}, line {frame.lineno}: {frame.line}" for frame in last)
    if "DataDependent" in type(error).__name__ or "data-dependent" in str(error):
        return ExportError(
            f"what it does depends on its input's values, which a fixed graph can't follow.{where}",
            "Write the choice with torch.where or torch.cond, or use runner predict.",
        )
    return ExportError(f"{first_line(error)}{where}", "--debug shows where this arose.")


class _ErrorKeepingFile(io.FileIO):
    """Keeps a failed write's error for later, as torch's writer would abort the process."""

    error: OSError | None = None

    def write(self, content: "ReadableBuffer", /) -> int:
        rest = whole = memoryview(content).cast("B")
        try:
            while rest and self.error is None:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error
        return len(whole)


def random_input(name: str, spec: TensorSpec, rows: int, shorter: Axes) -> Tensor:
    """Values in the training data's range, unless a plug-in's `[example_inputs]` has others."""
    shape, dtype = [rows, *spec["shape"]], getattr(torch, spec["dtype"])
    for axis in shorter.get(name, ()):
        shape[axis] = max(2, shape[axis] // 2)
    entry = plugins.extensions("example_inputs").get(name)
    if entry and (own := cast("Callable[..., Tensor | None]", entry.load())(shape)) is not None:
        return own.to(dtype)
    low, high = spec.get("range", (0, 1))
    if dtype.is_floating_point or dtype.is_complex:
        return (low + (high - low) * torch.rand(shape)).to(dtype)
    return torch.randint(int(low), int(high) + 1, shape).to(dtype)


def _largest_difference(model: _Exportable, exported: Runnable, free: Axes) -> float:
    """Compare the file with the model on random batches, and raise above the tolerance."""
    largest = 0.0
    for rows in CHECKED_BATCHES:
        inputs = model.example(rows, free if rows == 2 else {})
        wanted = model.outputs(*(tensor.clone() for tensor in inputs)).values()
        try:
            found = exported(*inputs)
        except Exception as error:
            raise ExportError(f"it fails on a batch of {rows}: {first_line(error)}") from error
        found = [found] if isinstance(found, Tensor) else found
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
