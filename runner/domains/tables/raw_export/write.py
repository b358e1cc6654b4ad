"""Writing the raw export, and checking it against `runner predict` on made-up and real rows."""

import re
import shlex
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import torch
from torch import Tensor, nn

from runner.common import findings
from runner.common.files.json_files import read_json, to_json
from runner.common.tensors import rng
from runner.common.types import ModelOutput
from runner.common.words import counted
from runner.data.frames.dialect import Dialect, as_names
from runner.data.frames.frame import stream_frames
from runner.data.frames.names import override, show, show_all
from runner.data.frames.sources.base import match_columns
from runner.data.frames.sources.parquet import InMemory
from runner.display.board import settings_table
from runner.display.output import Output
from runner.domains.tables.raw_export.assemble import encoders_alone, input_ports, whole_model
from runner.domains.tables.raw_export.columns import INPUT_TYPES, made_up_cells
from runner.domains.tables.raw_export.graph import OPSET
from runner.domains.tables.reader.preprocessing import TablePreprocessing
from runner.errors import RunnerError, RunnerWarning, UserError
from runner.inference import export
from runner.inference.export import ExportError
from runner.inference.load import Trained, load
from runner.inference.output_files import staging
from runner.inference.reopen import Reopened
from runner.store.bucket import fetch_input
from runner.tasks import Decoder

Rows = dict[str, np.ndarray]
"""Each column as the file takes it: doubles, or strings."""
_LEAST_ROWS, _MOST_ROWS, _MOST_FEATURES = 64, 1000, 2**24
_INPUT_IS = {
    "numeric": "a number, or NaN for none",
    "categorical": "the cell's text, or '' for none",
    "date": "the date as text, or '' for none",
}


def write_raw(
    runs: Sequence[Reopened], output: Output, path: Path, threshold: float | None
) -> dict[str, object]:
    """Write a file that averages `runs`, if it gives what `runner predict` does."""
    members = [_Member(each, threshold) for each in runs]
    trained, table, decoder = members[0].trained, members[0].table, members[0].decoder
    if not decoder.can_average and len(members) > 1:
        findings.decide(f"This task's folds can't be averaged. Using {trained.run.folder.shown}.")
        del members[1:]
    own_rows = _training_rows(table, trained.config.settings.data)
    samples = [_made_up_rows(table), *filter(None, [own_rows])]
    for member in members:
        _check_encoders(member, samples)
    with rng.fork_rng(0), staging(path, runs[0].run) as made:
        example = decoder.values(result := members[0].output(samples[0]))
        decoder.columns(example, result)  # This refuses a threshold for more than two classes.
        networks = [(member.table, member.network(samples[0])) for member in members]
        model, outputs = whole_model(networks, decoder, example)
        signature: export.Signature = {"inputs": input_ports(table), "outputs": outputs}
        description = export.describe(trained, "onnx", signature, decoder, predictions=True)
        description |= {"raw": True, "input_is": _input_is(table), "threshold": threshold}
        description["averaged"] = [m.trained.run.record["id"] for m in members if len(members) > 1]
        model.metadata_props.add(key=export.DESCRIPTION, value=to_json(description))
        if _has_description(path):  # An earlier export's FILE.json would now be wrong.
            Path(f"{made}.json").write_text(to_json(description) + "\n", encoding="utf-8")
        made.write_bytes(model.SerializeToString())
        difference = _largest_difference(str(made), members, samples)
    counts = [len(next(iter(rows.values()))) for rows in samples]
    description["checked"] = {
        "batch_sizes": [*export.CHECKED_BATCHES, *counts],
        "training_rows": sum(counts[1:]),
        "largest_difference": difference,
    }
    trained.show_notes(output, threshold_unused=threshold is None)
    if percents := [e.name for e in table.encoders if table.units.get(e.name) == "%"]:
        output.note(f"Give {show_all(percents)} as a share: 0.15 for 15%.")
    if own_rows is None:
        output.note("The training file can't be read, so its own spellings weren't checked.")
    checked = counted(counts[0], "made-up row") + "".join(f" and {n:,} real" for n in counts[1:])
    averaged = f"{trained.weights}; the mean of {len(members)} folds"
    takes, gives = export.listed(signature["inputs"][:30]), export.listed(outputs)
    summary = {
        "weights": averaged if members[1:] else trained.title,
        "takes": takes + ("\n..." if len(table.encoders) > 30 else ""),
        "gives": gives + ("" if threshold is None else f"\nthreshold: {threshold:g}"),
        "checked": f"{checked}: within {difference:.1e} of runner predict",
        "file": f"{path} ({path.stat().st_size / 1e6:,.2f} MB)",
    }
    output.show(settings_table("Export", summary))
    return description | {"dir": str(trained.run.folder.path), "output": str(path.absolute())}


class _Member:
    """One run's part in the file. A cross-validated sweep has a member for each fold."""

    def __init__(self, opened: Reopened, threshold: float | None) -> None:
        self.trained = load(opened, export.PLAIN_CPU)
        self.table = _table_of(self.trained)
        self.decoder = self.trained.make_decoder(threshold)

    def features(self, rows: Rows) -> Tensor:
        """The rows, encoded as `runner predict` does it."""
        source = InMemory(pa.table(rows), self.table.dialect)
        with warnings.catch_warnings(action="ignore", category=RunnerWarning), findings.recording():
            return torch.cat([b.values for b in self.table.inputs(source, len(source.table))])

    def output(self, rows: Rows) -> ModelOutput:
        with torch.no_grad():
            return self.decoder.run_model(self.trained.model, self.features(rows))

    def network(self, example: Rows) -> onnx.ModelProto:
        """The graph from features to probabilities, or to values in the target's units."""
        module = _Predicting(self.trained.model, self.decoder).eval().requires_grad_(False)
        program, _ = export.capture(module, (self.features(example)[:3].clone(),), {"x": []})
        try:
            with export.silenced():
                made = torch.onnx.export(program, opset_version=OPSET, verbose=False)
                assert made is not None
                return made.model_proto
        except Exception as error:
            raise ExportError(export.first_line(error)) from error


class _Predicting(nn.Module):
    def __init__(self, model: nn.Module, decoder: Decoder) -> None:
        super().__init__()
        self.model, self.decoder = model, decoder

    def forward(self, *features: Tensor) -> Tensor:
        return self.decoder.task.predict(self.decoder.run_model(self.model, features[0]))


def _table_of(trained: Trained) -> TablePreprocessing:
    table, run = trained.preprocessing, trained.run.folder.shown
    plain = f"runner export {shlex.quote(run)} -o model.onnx"
    if not isinstance(table, TablePreprocessing):
        problem = "--raw is for a run on data=table. This one's model takes tensors"
        raise UserError(f"{problem}: {plain}")
    refused = [encoder for encoder in table.encoders if encoder.type not in INPUT_TYPES]
    if refused and table.flat_rows:
        names, settings = [encoder.name for encoder in refused], trained.config.settings.data
        undone = " 'data.text=[]'" if settings.get("text") else ""  # A column has only one type.
        fixes = [
            override(key, *as_names(key, settings.get(key)), *names) + undone
            for key in ("categorical", "drop")
        ]
        raise UserError(
            f"--raw can't express a column of {refused[0].type}: {show_all(names, 20)}. ONNX can't "
            f"hash words.\nTrain again with {fixes[0]} if its values recur, or with {fixes[1]}. Or "
            f"export the model alone: {plain}"
        )
    if type(table) is not TablePreprocessing:
        names = [encoder.name for encoder in table.encoders]
        raise UserError(
            f"--raw can't express a column of text: {show_all(names, 20)}. ONNX has no tokenizer. "
            f"This writes the tokenizer beside the model: {plain}"
        )
    return table


def _has_description(path: Path) -> bool:
    try:
        return "model_format" in read_json(f"{path}.json")
    except RunnerError:
        return False


def _input_is(table: TablePreprocessing) -> dict[str, str]:
    words = {encoder.name: _INPUT_IS[encoder.type] for encoder in table.encoders}
    for name in words.keys() & table.units.keys():
        words[name] += "; as a share" if table.units[name] == "%" else f"; in {table.units[name]}"
    return words


def _made_up_rows(table: TablePreprocessing) -> Rows:
    random = np.random.default_rng(0)
    columns = {encoder.name: made_up_cells(encoder, random) for encoder in table.encoders}
    count = min(max(_LEAST_ROWS, *map(len, columns.values())), _MOST_FEATURES // table.width)
    rows = {name: np.resize(random.permutation(cells), count) for name, cells in columns.items()}
    for cells in rows.values():  # A last row with the category Total would pass for totals.
        cells[-1] = "" if cells.dtype == object else np.nan
    return rows


def _training_rows(table: TablePreprocessing, settings: Mapping[str, object]) -> Rows | None:
    """Rows from the start of the file that the `data` settings name. None if it is unreadable."""
    try:
        path = fetch_input(str(settings.get("path")))
        source = table.cells(path, np.empty(0), Dialect.checked(**settings)).open()
        names = match_columns(source, [encoder.name for encoder in table.encoders], table.header)
        frame = next(stream_frames(source, names, names, table.units))
        count = min(len(frame), _MOST_ROWS, _MOST_FEATURES // table.width)
        frame = frame.where(np.linspace(0, len(frame) - 1, count).astype(int))
        return {
            encoder.name: frame.numbers(name)
            if encoder.type == "numeric"
            else np.array(frame.strings(name).tolist(), object)
            for encoder, name in zip(table.encoders, names, strict=True)
        }
    except UserError:
        return None


def _check_encoders(member: _Member, samples: Sequence[Rows]) -> None:
    """Check the encoders without the model, so that a difference can be traced to its column."""
    table = member.table
    session = export.onnx_session(encoders_alone(table).SerializeToString())
    advice = "Write dates as 2024-01-31 or 2024-01-31 18:30:00, or leave the column out."
    for rows in samples:
        try:
            [found] = session.run(None, rows)
        except Exception as error:
            problem = re.search(r": A (cell of .*)' Status", str(error))
            reason = (
                f"in its training data, a {problem[1]}" if problem else export.first_line(error)
            )
            raise ExportError(reason, advice if "no date" in reason else "") from error
        differs = ~np.isclose(
            found, member.features(rows).numpy(), export.TOLERANCE, export.TOLERANCE
        )
        if differs.any():
            row, feature = np.argwhere(differs)[0]
            name, kind, _ = next(c for c in table.input_columns if feature < c.features.stop)
            cell = f"{show(str(rows[name][row]))} in the column {show(name)}"
            reason = f"ONNX would not read {cell} as runner does"
            raise ExportError(reason, advice if kind == "date" else "")


def _largest_difference(file: str, members: Sequence[_Member], samples: Sequence[Rows]) -> float:
    """Compare the file's values with the members' mean, and raise above the tolerance."""
    session, decoder, largest = export.onnx_session(file), members[0].decoder, 0.0
    for rows in samples:
        outputs = [member.output(rows) for member in members]
        values = np.mean([m.decoder.values(o) for m, o in zip(members, outputs, strict=True)], 0)
        if not np.isfinite(values).all():
            raise RunnerError("The model gives NaN or infinity, so no export can be checked.")
        for count in (*export.CHECKED_BATCHES, len(values)):
            try:
                found = session.run(None, {name: cells[:count] for name, cells in rows.items()})
                apart = abs(found[-1].reshape(values[:count].shape) - values[:count]).max()
            except Exception as error:
                reason = f"it fails on a batch of {count}: {export.first_line(error)}"
                raise ExportError(reason) from error
            export.check_tolerance(apart, abs(values).max(), count)
            largest = max(largest, float(apart))
        if not _decides_alike(found, decoder, outputs[0]):
            raise ExportError(f"{type(decoder).__name__} makes its predictions in its own way")
    return largest


def _decides_alike(found: list[np.ndarray], decoder: Decoder, output: ModelOutput) -> bool:
    """Whether `prediction` is what the decoder makes of the file's own values."""
    values = found[-1].reshape(len(found[-1]), -1) if found[-1].ndim == 1 else found[-1]
    given = found[0].tolist()
    if len(found) > 1 and found[0].dtype == bool:
        given = [decoder.labels(len(row))[row].tolist() for row in found[0]]
    return list(decoder.columns(values, output)["prediction"]) == given
