"""What is shown while a sweep runs, and before and after."""

import math
import shlex
import time
from collections.abc import Mapping
from typing import Self

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from runner.common.status import Status
from runner.common.words import argument, counted
from runner.display import sweeps
from runner.display.output import Output
from runner.display.tables import new_table
from runner.display.text import duration, literal, number
from runner.results.ranking import varied_keys
from runner.store.sweep_records import SweepRecord, TrialRecord

_SECONDS_BETWEEN_FRAMES = 0.25
_SECONDS_BETWEEN_LINES = 60
_LATEST = 8


class SweepProgress:
    """A live table on a terminal, and a line for each trial elsewhere.

    It is drawn when asked to be, as a thread of its own would make forking unsafe.
    """

    def __init__(self, output: Output, sweep: SweepRecord, count: float) -> None:
        self.output, self.sweep, self.count = output, sweep, count
        self._ended: list[TrialRecord] = []
        self._warned: set[str] = set()
        self._live: Live | None = None
        self._began = self._last = time.monotonic()
        self._stopping = False

    def __enter__(self) -> Self:
        if self.output.is_live:
            self._live = Live(
                console=self.output.console,
                transient=True,
                auto_refresh=False,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live is not None:
            self._live.stop()

    def begin(self, folder: str, jobs: int, place: str) -> None:
        done = sum(
            trial["status"] not in (Status.PENDING, Status.INTERRUPTED)
            for trial in self.sweep["trials"]
        )
        count = "trials" if math.isinf(self.count) else counted(int(self.count), "trial")
        self.output.line(Text.assemble(("Sweep ", "bold"), literal(folder)))
        self.output.note(
            (f"{counted(done, 'trial')} done already. " if done else "")
            + f"Running {count}, {jobs} at a time, {place}."
        )

    @property
    def is_due(self) -> bool:
        return self._live is not None and time.monotonic() - self._last > _SECONDS_BETWEEN_FRAMES

    def update(self, running: Mapping[int, float], stopping: bool) -> None:
        """`running` has each trial's seconds so far."""
        if stopping and not self._stopping:
            self._stopping = True
            self.output.note("Stopping: the trials are saving. Ctrl-C twice leaves at once.")
        if self._live is not None:
            self._live.update(self._frame(running), refresh=True)
        elif time.monotonic() - self._last > _SECONDS_BETWEEN_LINES:
            steps = (f"{n} at step {self.sweep['trials'][n]['steps']:,}" for n in running)
            self.output.note(f"Under way: trial {', '.join(steps)}")
        else:
            return
        self._last = time.monotonic()

    def ended(self, trial: TrialRecord) -> None:
        self._ended.append(trial)
        if self._live is None or trial["status"] == Status.FAILED:
            figure = f"{self.sweep['metric']} {number(trial['value'])}"
            figure = trial["error"].partition("\n")[0] if trial["error"] else figure
            self.output.note(
                f"[{self._position()}] trial {trial['number']} {trial['status']} "
                f"({sweeps.params_text(trial)}): {figure}".replace(" ():", ":")
            )
            self._last = time.monotonic()

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self.output.warn(message)

    def _done(self) -> int:
        """The trials that have ended, with the repeats that were skipped after pruning."""
        settings, trials = self.sweep["settings"], self.sweep["trials"]
        pruned = (settings[t["setting"]] for t in self._ended if t["status"] == Status.PRUNED)
        spared = sum(trials[n]["status"] == Status.SKIPPED for s in pruned for n in s["trials"])
        return len(self._ended) + spared

    def _position(self) -> str:
        return str(self._done()) + ("" if math.isinf(self.count) else f"/{int(self.count)}")

    def _frame(self, running: Mapping[int, float]) -> RenderableType:
        room = max(1, self.output.console.height - 8)
        going = [
            self.sweep["trials"][n] | {"status": Status.RUNNING, "seconds": seconds}
            for n, seconds in list(running.items())[:room]
        ]
        latest = min(_LATEST, room - len(going))
        rows = [*(self._ended[-latest:] if latest else ()), *going]
        keys = varied_keys(rows)
        table = new_table()
        table.add_column("trial", justify="right")
        for key in keys:
            table.add_column(literal(key), style="cyan", overflow="ellipsis")
        for heading in (self.sweep["metric"], "epoch", "time"):
            table.add_column(literal(heading), justify="right", no_wrap=True)
        table.add_column("status", no_wrap=True)
        for row in rows:
            figures = (number(row["value"]), number(row["epochs"]), duration(row["seconds"]))
            status = sweeps.status_text(row["status"])
            table.add_row(str(row["number"]), *sweeps.param_cells(row, keys), *figures, status)
        return Group(table, self._bar())

    def _bar(self) -> Table:
        done, elapsed = self._done(), time.monotonic() - self._began
        figures = [duration(elapsed)]
        if done and not math.isinf(self.count):
            figures.append(f"{duration(elapsed * max(0, self.count - done) / done)} left")
        if best := self.sweep["best"]:
            figures.append(f"best {number(best['value'])} (trial {best['trial']})")
        bar = ProgressBar(None if math.isinf(self.count) else self.count, done, 24)
        grid = Table.grid(padding=(0, 2))
        grid.add_row(Text(self._position(), "cyan"), bar, Text("  ".join(figures), no_wrap=True))
        return grid


def show_leaderboard(output: Output, sweep: SweepRecord) -> None:
    for table in sweeps.leaderboard_tables(sweep):
        output.show(table)
    for line in sweeps.closing_lines(sweep):
        output.line(line)
    for caveat in sweep.get("caveats", ()):
        output.warn(caveat)
    command = f"runner resume {argument(sweeps.short_path(sweep['dir']))}"
    if sweep["status"] != Status.FINISHED:
        retry = ", and retry failures" if sweep["status"] == Status.FAILED else ""
        output.note(f"To continue{retry}: {command}")
    elif any(trial["status"] == Status.PENDING for trial in sweep["trials"]):
        output.note(f"The time is up. To run the rest: {command} sweep.minutes=null")


def show_trials(output: Output, sweep: SweepRecord) -> None:
    """For a dry run: a line for each, with its overrides as `runner train` takes them."""
    width = len(str(len(sweep["trials"]) - 1))
    for trial in sweep["trials"]:
        label = Text(f"{trial['number']:>{width}}  ", "dim")
        output.line(label + literal(shlex.join(trial["overrides"])))
    later = " The search chooses any others from the results." * (sweep["sampler"] == "tpe")
    output.note(f"{counted(len(sweep['trials']), 'trial')}.{later} Nothing was written.")
