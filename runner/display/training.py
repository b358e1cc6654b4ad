"""What is shown while a model trains."""

from __future__ import annotations

import math
import sys
import time
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from rich.cells import cell_len
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from runner.common.artefacts import Artefact
from runner.common.debugger import before_breakpoint
from runner.common.status import Status
from runner.display.artefacts import render_artefact
from runner.display.graph import render_graph
from runner.display.output import Output
from runner.display.text import duration, number, printable
from runner.engine.hook import Hook
from runner.engine.trainer import Trainer

if TYPE_CHECKING:
    from rich.live import Live

_SECONDS_BETWEEN_LINES = 10
_GRAPH_LINES = 25
_NARROWEST = {"epoch": 5, "step": 7}


class TrainingDisplay(Hook):
    """A row for each evaluation, under a progress bar on a terminal, or as plain lines elsewhere.

    The bar is drawn from another thread, from values on the host, so it costs a step nothing.
    """

    def __init__(self, output: Output) -> None:
        self.output = output
        self._live: Live | None = None
        self._cleanup = ExitStack()
        self._columns: dict[str, int] = {}
        self._artefacts: dict[str, Artefact] = {}
        self._began = self._last_line = time.monotonic()
        self._first_step = 0
        self._names: set[str] = set()
        self._evaluated = self._has_ended = False

    def on_train_start(self, trainer: Trainer) -> None:
        self._first_step = trainer.counter.step

    def on_step_start(self, trainer: Trainer) -> None:
        # The clock and the bar wait for the start hooks, which may be slow, and draw their own.
        if trainer.counter.step != self._first_step:
            if self._live and not self._live.is_started and sys.gettrace() is None:
                self._live.start()  # The debugger has let training continue.
            return
        self._began = self._last_line = time.monotonic()
        if self.output.is_live:
            from rich.live import Live

            bar = partial(self._bar, trainer)
            self._live = Live(get_renderable=bar, console=self.output.console, transient=True)
            self._cleanup.enter_context(self._live)
            self._cleanup.enter_context(before_breakpoint(self._live.stop))

    def on_train_end(self, trainer: Trainer) -> None:
        self._cleanup.close()
        if trainer.status is not Status.FAILED:
            folder = trainer.run.folder if trainer.run else None
            for name, artefact in self._artefacts.items():
                self.output.show(render_artefact(name, artefact, folder))
        self._artefacts, self._has_ended = {}, True

    def on_artefact(self, trainer: Trainer, name: str, artefact: Artefact) -> None:
        if artefact.get("kind") == "graph":
            if self.output.shows_graph:
                self.output.show(render_graph(artefact["graph"], artefact["depth"], _GRAPH_LINES))
        elif not artefact.get("quiet"):
            # Keep the last artefact of each name, to show at the end.
            self._artefacts[name] = {**artefact, "step": trainer.counter.step}
            if self._has_ended:  # A later hook's on_train_end published the artefact.
                self.on_train_end(trainer)

    def on_evaluation_end(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        self._evaluated = True

    def after_recorded_monitor(self, trainer: Trainer) -> None:
        """Without validation, print a row now and then when a hook records the monitor."""
        if not trainer.validation.sets:
            is_time = time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES
            self._evaluated = trainer.counter.epoch_ended or trainer.ending or is_time

    def _show_evaluation(self, trainer: Trainer, recorded: dict[str, float]) -> None:
        """Print a row. This waits for `on_metrics`, as hooks may add to an evaluation's values."""
        counter, monitor = trainer.counter, trainer.monitor
        head, loss = "train/loss", trainer.metrics.get("train/loss", trainer.step.meter.latest)
        if trainer.validation.sets:  # The mean since the last row, and not over the logged steps.
            head = head if monitor.metric == head else "mean loss"
            loss = trainer.validation.recent_loss
        row = {"epoch": counter.epoch, "step": counter.step, head: loss}
        if trainer.train_data.is_blank:
            del row["epoch"]
        # The first validation set's metrics are also under plain val/, so omit its own names.
        first_set = tuple(f"{name}/" for name in list(trainer.validation.sets)[:1] if name != "val")
        for name, value in recorded.items():
            if name.startswith("val/") and not name.startswith(first_set):
                row[name] = value
            elif name == monitor.metric:
                row.setdefault(name, value)
        if row.keys() - self._names:  # The row of step 0 lacks what hooks record.
            self._names.update(row)
            self._start_table(list(row), monitor.metric)
        cells = [number(row.get(name)).rjust(width) for name, width in self._columns.items()]
        line = Text("  ".join(cells))
        if monitor.improved and monitor.step == counter.step:
            line.append("  * best", "bold green")
        self.output.line(line)
        self._last_line = time.monotonic()

    def _start_table(self, names: list[str], monitored: str) -> None:
        """Choose the columns and print the heading. A terminal gets only the columns that fit."""
        room = self.output.console.width - len("  * best") if self.output.is_live else math.inf
        first = ("epoch", "step", monitored, "train/loss", "mean loss", "val/loss")
        widths = {}
        for name in sorted(names, key=lambda name: (name not in first, name.endswith("/error"))):
            width = max(cell_len(printable(name)), _NARROWEST.get(name, 9))
            if name in first or width <= room:
                widths[name] = width
                room -= width + 2
        self._columns = {name: widths[name] for name in names if name in widths}
        heading = "  ".join(printable(name).rjust(width) for name, width in self._columns.items())
        self.output.line(Text(heading, "bold"))
        if self.output.is_live:
            rule = "-" if self.output.console.options.ascii_only else "─"
            self.output.line(Text(rule * len(heading), "dim"))

    def on_metrics(self, trainer: Trainer, row: dict[str, float]) -> None:
        if self._evaluated or (not row["step"] and trainer.validation.sets):
            self._evaluated = False
            self._show_evaluation(trainer, row)
        elif self._live is None and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self.output.line(f"{self._position(trainer)}, {', '.join(self._figures(trainer))}")

    def _position(self, trainer: Trainer) -> str:
        total = trainer.counter.total_steps
        return f"step {trainer.counter.step:,}" + (f"/{total:,}" if total else "")

    def _figures(self, trainer: Trainer) -> list[str]:
        counter = trainer.counter
        rate = (counter.step - self._first_step) / max(1e-9, time.monotonic() - self._began)
        figures = [f"loss {number(trainer.step.meter.latest)}"]
        if trainer.signal:
            return [*figures, "stopping; Ctrl-C again leaves at once"]
        figures.append(f"{rate:,.0f} steps/s" if rate >= 10 else f"{rate:.2f} steps/s")
        if counter.total_steps and rate:
            figures.append(f"{duration(max(0, counter.total_steps - counter.step) / rate)} left")
        return figures

    def _bar(self, trainer: Trainer) -> RenderableType:
        from rich.progress_bar import ProgressBar

        counter = trainer.counter
        left, right = self._position(trainer), "  ".join(self._figures(trainer))
        width = max(4, min(60, self.output.console.width - len(left) - len(right) - 4))
        bar = ProgressBar(1.0 if counter.total_steps else None, counter.fraction, width)
        grid = Table.grid(padding=(0, 2))
        grid.add_row(Text(left, "cyan", no_wrap=True), bar, Text(right, no_wrap=True))
        return grid
