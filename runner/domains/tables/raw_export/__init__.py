"""runner export --raw: one ONNX file from a table's own columns to its predictions."""

from runner.common.files.paths import refuse_foreign
from runner.display.output import Output
from runner.errors import ConfigError
from runner.inference.export import DESCRIPTION, OnnxExporter
from runner.inference.exporters import Exporter
from runner.inference.output_files import checked_output
from runner.inference.reopen import Reopened


class RawExporter(Exporter):
    takes_threshold = True
    averages_folds = True

    def export(self, opened: Reopened, output: Output) -> dict[str, object]:
        options, runs = self.options, [opened, *opened.folds]
        is_onnx = options.format in (None, "onnx", self.name) and options.suffix != "pt2"
        if options.adapter or not is_onnx:
            reason = "--raw writes ONNX, as no other format takes text."
            raise ConfigError(f"{reason} Use -o model.onnx.")
        for each in runs:
            path = checked_output(options.file or "model.onnx", each.run, DESCRIPTION.encode())
        if options.file is None:
            refuse_foreign(path, DESCRIPTION.encode())
        OnnxExporter.require_libraries()
        from runner.domains.tables.raw_export.write import write_raw  # It imports onnx.

        return write_raw(runs, output, path, options.threshold)
