"""Capturing a model's graph, and writing it as torch.export's file or as ONNX."""

import errno
import io
import logging
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from runner.common.failures import user_frames
from runner.common.files.atomic import as_private_as, partial_for, writing
from runner.errors import RunnerError, import_extra
from runner.experiment.saved import SavedRun

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer
    from onnxruntime import InferenceSession
    from onnxscript.ir import SymbolicDim

Runnable = Callable[..., Sequence[Tensor] | Tensor]
DESCRIPTION = "runner.json"
"""The description's name inside the file."""
_NO_SPACE = re.compile(rf"(?:os error|Errno) ({errno.ENOSPC}|{errno.EDQUOT}|{errno.EFBIG})\b")
"""safetensors, tokenizers and copytree report a failed write only in their message."""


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
        message = (
            f"The model can't be exported: {reason.rstrip('.')}.\n{advice} Nothing was written."
        )
        super().__init__(message.replace("\n ", "\n"))


def first_line(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


@contextmanager
def silenced() -> Iterator[None]:
    """The exporters print whole graphs when they fail, and notes for their developers otherwise."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stderr(io.StringIO()),
            redirect_stdout(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(level)


def capture(
    model: nn.Module, example: tuple[Tensor, ...], varying: dict[str, list[int]]
) -> tuple[ExportedProgram, dict[str, list[int]]]:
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
        raise _explained(error) from error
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


def _is_free(size: object) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def _explained(error: Exception) -> ExportError:
    where = "".join(
        f"\nAt {f.filename}, line {f.lineno}: {f.line}" for f in user_frames(error)[-1:]
    )
    if "DataDependent" in type(error).__name__ or "data-dependent" in str(error):
        return ExportError(
            f"what it does depends on its input's values, which a fixed graph can't follow.{where}",
            "Write the choice with torch.where or torch.cond, or use runner predict.",
        )
    return ExportError(f"{first_line(error)}{where}", "--debug shows where this arose.")


@contextmanager
def scratch_folder(path: Path, run: SavedRun) -> Iterator[Path]:
    """In which to make what will be `path`. An export holds the run's labels and vocabularies."""
    place = next(
        each for each in (path.absolute(), *path.absolute().parents) if each.parent.exists()
    )
    with as_private_as([run.folder.record], path), writing(path), partial_for(place) as scratch:
        scratch.mkdir()
        try:
            yield scratch
        except Exception as error:
            if not (found := _NO_SPACE.search(str(error))):
                raise
            raise OSError(int(found[1]), os.strerror(int(found[1]))) from error


class _PatientFile(io.FileIO):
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


def _write_pt2(program: ExportedProgram, signature: Signature, about: str, path: Path) -> Runnable:
    with silenced():
        with _PatientFile(path, "wb") as written:
            torch.export.save(program, written, extra_files={DESCRIPTION: about})
        if written.error:
            raise written.error
        with path.open("rb") as file:
            return torch.export.load(file).module()


def onnx_session(model: str | bytes) -> "InferenceSession":
    """Of a file's name, or its content."""
    runtime = import_extra("onnxruntime", "onnx")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    try:
        return runtime.InferenceSession(model, options, ["CPUExecutionProvider"])
    except Exception as error:
        raise ExportError(first_line(error)) from error


def _write_onnx(program: ExportedProgram, signature: Signature, about: str, path: Path) -> Runnable:
    names = [info["name"] for info in signature["inputs"]]
    outputs = [info["name"] for info in signature["outputs"]]
    try:
        with silenced():
            made = torch.onnx.export(
                program, input_names=names, output_names=outputs, verbose=False
            )
            assert made is not None
            axes: dict[str | SymbolicDim, str] = {
                str(size): name
                for value, info in zip(made.model.graph.inputs, signature["inputs"], strict=True)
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


WRITERS = {"pt2": _write_pt2, "onnx": _write_onnx}
"""Each writes the file, with `about` as its description, and returns the model as that loads."""
REQUIRED_MODULES = {"onnx": ("onnx", "onnxscript", "onnxruntime")}
"""By format, which is also the name of the extra that installs them."""
