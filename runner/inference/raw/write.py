"""Writes the file, once it is known to give what `runner predict` does."""

import shlex
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

from runner.common import rng
from runner.common.files import read_json, to_json
from runner.data.table.names import override, show_all
from runner.data.table.options import as_names
from runner.data.table.preprocessing import TablePreprocessing
from runner.display.output import Output
from runner.display.tables import settings_table
from runner.display.text import counted
from runner.errors import RunnerError, UserError
from runner.inference import export_formats as formats
from runner.inference.export import CHECKED_BATCHES, describe, listed, staging
from runner.inference.inputs import stored_preprocessing
from runner.inference.load import Trained, load
from runner.inference.raw import check
from runner.inference.raw.assemble import encoders_alone, input_ports, whole_model
from runner.inference.raw.columns import INPUT_TYPES
from runner.inference.raw.graph import OPSET
from runner.inference.raw.samples import made_up_rows, training_rows
from runner.inference.reopen import Reopened
from runner.tasks import Decoder

_INPUT_IS = {
    "numeric": "a number, or NaN for none",
    "categorical": "the cell's text, or '' for none",
    "date": "the date as text, or '' for none",
}


class _Predicting(nn.Module):
    def __init__(self, model: nn.Module, decoder: Decoder) -> None:
        super().__init__()
        self.model, self.decoder = model, decoder

    def forward(self, *features: Tensor) -> Tensor:
        return self.decoder.task.predict(self.decoder.run_model(self.model, features[0]))


def write_raw(
    opened: Reopened, output: Output, path: Path, weights: str | None
) -> dict[str, object]:
    config = opened.config.changed({"trainer.channels_last": False, "trainer.device": "cpu"})
    trained = load(opened.run, config, weights)
    table = _table_of(trained)
    decoder = trained.task.make_decoder(trained.inputs["classes"], table.target_names)
    own_rows = training_rows(table, trained.config.settings.data)
    samples = [made_up_rows(table), *filter(None, [own_rows])]
    check.check_encoders(encoders_alone(table).SerializeToString(), table, samples)
    network = _Predicting(trained.model, decoder).eval().requires_grad_(False)
    with rng.fork_rng(0), staging(path) as made:
        features = check.encoded(table, samples[0])[:3].clone()
        program, _ = formats.capture(network, (features,), {"features": []})
        model, outputs = whole_model(table, _as_onnx(program), decoder, network(features).numpy())
        signature: formats.Signature = {"inputs": input_ports(table), "outputs": outputs}
        description = describe(trained, "onnx", signature, decoder, predictions=True)
        description |= {"raw": True, "input_is": _input_is(table)}
        model.metadata_props.add(key=formats.DESCRIPTION, value=to_json(description))
        if _has_description(path):  # An earlier export's would now be wrong.
            Path(f"{made}.json").write_text(to_json(description) + "\n", encoding="utf-8")
        made.write_bytes(model.SerializeToString())
        difference = check.largest_difference(str(made), table, trained.model, decoder, samples)
    counts = [len(next(iter(rows.values()))) for rows in samples]
    description["checked"] = {
        "batch_sizes": [*CHECKED_BATCHES, *counts],
        "training_rows": sum(counts[1:]),
        "largest_difference": difference,
    }
    for note in trained.notes:
        output.note(note)
    if percents := [e.name for e in table.encoders if table.units.get(e.name) == "%"]:
        output.note(f"Give {show_all(percents)} as a share: 0.15 for 15%.")
    if own_rows is None:
        output.note("The training file can't be read, so its own spellings weren't checked.")
    checked = counted(counts[0], "made-up row") + "".join(f" and {n:,} real" for n in counts[1:])
    summary = {
        "weights": trained.title,
        "takes": listed(signature["inputs"][:30]) + "\n..." * (len(table.encoders) > 30),
        "gives": listed(outputs),
        "checked": f"{checked}: within {difference:.1e} of runner predict",
        "file": f"{path} ({path.stat().st_size / 1e6:,.2f} MB)",
    }
    output.show(settings_table("Export", summary))
    return description | {"dir": str(opened.run.folder.path), "output": str(path.absolute())}


def _table_of(trained: Trained) -> TablePreprocessing:
    table, run = stored_preprocessing(trained), trained.run.folder.shown
    plain = f"runner export {shlex.quote(run)} -o model.onnx"
    if not isinstance(table, TablePreprocessing):
        raise UserError(
            f"--raw is for a run on data=table. This one's model takes tensors: {plain}"
        )
    refused = [encoder for encoder in table.encoders if type(encoder) not in INPUT_TYPES]
    if refused and table.flat_rows:
        names, settings = [encoder.name for encoder in refused], trained.config.settings.data
        fixes = [
            override(key, *as_names(key, settings.get(key)), *names)
            for key in ("categorical", "drop")
        ]
        raise UserError(
            f"--raw can't express a column of {refused[0].type}: {show_all(names, 20)}. ONNX can't "
            f"hash words.\nTrain with {fixes[0]} if its values recur, or with {fixes[1]}. Or "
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


def _as_onnx(program: torch.export.ExportedProgram) -> onnx.ModelProto:
    try:
        with formats.silenced():
            made = torch.onnx.export(program, opset_version=OPSET, verbose=False)
            assert made is not None
            return made.model_proto
    except Exception as error:
        raise formats.ExportError(formats.first_line(error)) from error


def _input_is(table: TablePreprocessing) -> dict[str, str]:
    units = {
        name: "as a share" if unit == "%" else f"in {unit}" for name, unit in table.units.items()
    }
    return {
        encoder.name: "; ".join(filter(None, [_INPUT_IS[encoder.type], units.get(encoder.name)]))
        for encoder in table.encoders
    }
