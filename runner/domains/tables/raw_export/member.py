"""One run's part in an exported file. A cross-validated sweep has a member for each fold."""

import shlex
import warnings

import onnx
import pyarrow as pa
import torch
from torch import Tensor, nn

from runner.common import findings
from runner.common.types import ModelOutput
from runner.data.frames.dialect import as_names
from runner.data.frames.names import override, show_all
from runner.data.frames.sources.memory import InMemory
from runner.domains.tables.raw_export.columns import INPUT_TYPES
from runner.domains.tables.raw_export.graph import OPSET
from runner.domains.tables.raw_export.samples import Rows
from runner.domains.tables.reader.preprocessing import TablePreprocessing
from runner.errors import RunnerWarning, UserError
from runner.inference import export_formats as formats
from runner.inference.inputs import stored_preprocessing
from runner.inference.load import Trained, load
from runner.inference.reopen import Reopened
from runner.tasks import Decoder


class Member:
    def __init__(self, opened: Reopened, weights: str | None) -> None:
        config = opened.config.changed({"trainer.channels_last": False, "trainer.device": "cpu"})
        self.trained = trained = load(opened.run, config, weights)
        self.table = _table_of(trained)
        self.decoder = trained.task.make_decoder(trained.inputs["classes"], self.table.target_names)

    def features(self, rows: Rows) -> Tensor:
        """As `runner predict` makes them."""
        source = InMemory(pa.table(rows), self.table.dialect)
        with warnings.catch_warnings(action="ignore", category=RunnerWarning), findings.recording():
            return torch.cat([b.values for b in self.table.inputs(source, len(source.table))])

    def output(self, rows: Rows) -> ModelOutput:
        with torch.no_grad():
            return self.decoder.run_model(self.trained.model, self.features(rows))

    def network(self, example: Rows) -> onnx.ModelProto:
        """From features to probabilities, or to values in the target's units."""
        module = _Predicting(self.trained.model, self.decoder).eval().requires_grad_(False)
        program, _ = formats.capture(module, (self.features(example)[:3].clone(),), {"x": []})
        try:
            with formats.silenced():
                made = torch.onnx.export(program, opset_version=OPSET, verbose=False)
                assert made is not None
                return made.model_proto
        except Exception as error:
            raise formats.ExportError(formats.first_line(error)) from error


class _Predicting(nn.Module):
    def __init__(self, model: nn.Module, decoder: Decoder) -> None:
        super().__init__()
        self.model, self.decoder = model, decoder

    def forward(self, *features: Tensor) -> Tensor:
        return self.decoder.task.predict(self.decoder.run_model(self.model, features[0]))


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
        undone = " 'data.text=[]'" * bool(settings.get("text"))  # A column can have only one type.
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
