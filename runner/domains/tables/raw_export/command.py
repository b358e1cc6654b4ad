"""Checks the options of `runner export --raw`, and that ONNX is installed."""

from collections.abc import Sequence
from pathlib import Path

from runner.common.files.atomic import refuse_foreign
from runner.display.output import Output
from runner.errors import ConfigError, import_extra
from runner.inference.export_formats import DESCRIPTION, REQUIRED_MODULES
from runner.inference.output_files import checked_output
from runner.inference.reopen import Reopened


def export_raw(
    runs: Sequence[Reopened],
    output: Output,
    file: str | Path | None,
    form: str | None,
    weights: str | None,
    adapter: bool,
    threshold: float | None,
) -> dict[str, object]:
    """`runs` is one run, or the folds to average."""
    if adapter or form not in (None, "onnx") or Path(file or "").suffix.lower() == ".pt2":
        raise ConfigError("--raw writes ONNX, as no other format takes text. Use -o model.onnx.")
    for opened in runs:
        path = checked_output(file or "model.onnx", opened.run, DESCRIPTION.encode())
    if file is None:
        refuse_foreign(path, DESCRIPTION.encode())
    for module in REQUIRED_MODULES["onnx"]:
        import_extra(module, "onnx")
    from runner.domains.tables.raw_export.write import write_raw

    return write_raw(runs, output, path, weights, threshold)
