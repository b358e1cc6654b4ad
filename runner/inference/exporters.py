"""The formats of `runner export`: their contract, and which one the options choose."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from runner.common import plugins
from runner.errors import ConfigError

if TYPE_CHECKING:
    from runner.display.output import Output
    from runner.inference.reopen import Reopened

_CORE = {
    "pt2": plugins.Extension("runner.inference.export:Pt2Exporter"),
    "onnx": plugins.Extension("runner.inference.export:OnnxExporter"),
}


@dataclass(frozen=True)
class ExportOptions:
    """The flags of `runner export`, as the user gave them."""

    file: str | Path | None = None
    format: str | None = None
    predictions: bool = False
    raw: bool = False
    adapter: bool = False
    threshold: float | None = None

    @property
    def suffix(self) -> str:
        """The file extension of `-o`, in lower case and without the dot."""
        return Path(self.file or "").suffix.lower().lstrip(".")


class Exporter(ABC):
    """One format. A plug-in lists its class under `[exporters]`, by the name for `--format`.

    For a file that is made from the model's graph, subclass `export.GraphExporter`.
    """

    writes_file: ClassVar[bool] = False
    """Whether the export is one file, so that `-o FILE.NAME` chooses the format NAME."""
    takes_threshold: ClassVar[bool] = False
    """Whether the exported model gives labels, so that `--threshold` has a meaning."""
    averages_folds: ClassVar[bool] = False
    """Whether it exports the mean of a cross-validated sweep's folds, from `opened.folds`."""

    def __init__(self, name: str, options: ExportOptions) -> None:
        self.name, self.options = name, options

    @abstractmethod
    def export(self, opened: Reopened, output: Output) -> dict[str, object]:
        """Write the run's model, show a summary, and return what `--json` prints.

        `load.load(opened)` builds the model, and `output_files.checked_output` checks a path.
        """

    def checked_export(self, opened: Reopened, output: Output) -> dict[str, object]:
        """`export`, unless that would give one fold where `runner predict` averages them."""
        from runner.inference.averaging import load_members, refusal

        if opened.folds and not self.averages_folds and len(load_members(opened)) > 1:
            raise refusal(opened, f"The format {self.name} holds only one model.")
        return self.export(opened, output)


def formats() -> dict[str, plugins.Extension]:
    """The built-in and plug-in formats by name, without importing their exporters."""
    added = plugins.extensions("exporters")
    if clashing := sorted(added.keys() & _CORE.keys()):
        raise ConfigError(
            f"A plug-in has '{clashing[0]}' under [exporters], which is a built-in format. "
            "Rename it, or uninstall the plug-in."
        )
    return _CORE | added


def choose_exporter(options: ExportOptions) -> Exporter:
    """`--raw` and `--adapter` choose the formats of those names, which check any `--format`."""
    if options.raw or options.adapter:
        name = "raw" if options.raw else "adapter"
    else:
        name = options.format or format_by_suffix(options) or "pt2"
    return _exporter_class(name)(name, options)


def format_by_suffix(options: ExportOptions) -> str | None:
    name = options.suffix
    return name if name in formats() and _exporter_class(name).writes_file else None


def _exporter_class(name: str) -> type[Exporter]:
    known = formats()
    if name not in known:
        *others, last = known
        raise ConfigError(f"The format must be {', '.join(others)} or {last}, not {name!r}.")
    found = known[name].load()
    if not (isinstance(found, type) and issubclass(found, Exporter)):
        raise ConfigError(f"{known[name].target} must subclass {Exporter.__module__}.Exporter.")
    return found
