"""A sweep in the terminal: its progress, and its leaderboard from the content of sweep.json."""

import json
import math
import shlex
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Self

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from runner.common.status import Status
from runner.common.words import argument, counted, first_few
from runner.display.board import STATUS_STYLES, Board, Cell, Column, number_cell, status_cell
from runner.display.output import Output
from runner.display.scores import heading, score
from runner.display.standings import (
    INTERVAL,
    caveats,
    conclusion,
    interval_cell,
    mean_text,
    overview_board,
    spread_name,
    verdict_text,
)
from runner.display.text import duration, literal, number, short_path
from runner.results.entries import COMPLETE
from runner.results.groups import REPEAT_KEYS, group_by
from runner.results.ranking import has_rank, is_repeated, losses_of, ranked, varied_keys
from runner.results.standings import Standings
from runner.store.sweep_records import SettingRecord, SweepRecord, TrialRecord

_SECONDS_BETWEEN_FRAMES = 0.25
_SECONDS_BETWEEN_LINES = 60
_LATEST_TRIALS = 8
_BAR_WIDTH = 20
_DETAILED_SETTINGS = 5
"""How many of the best settings have their other metrics shown."""


class SweepProgress:
    """A live table on a terminal, and a line for each trial elsewhere.

    The table is drawn only in `update`, as a thread of its own would make forking unsafe.
    """

    def __init__(
        self, output: Output, sweep: SweepRecord, count: float, budget: float | None = None
    ) -> None:
        self.output, self.sweep, self.count, self.budget = output, sweep, count, budget
        self._ended: dict[int, TrialRecord] = {}
        """By number, the latest last. A trial that was paused ends more than once."""
        self._warned: set[str] = set()
        self._live: Live | None = None
        self._began = self._last = time.monotonic()
        self._stopping = False
        self._done_before = self._done()[0]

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
        to_run = (Status.PENDING, Status.INTERRUPTED)
        done = sum(trial["status"] not in to_run for trial in self.sweep["trials"])
        count = "trials" if math.isinf(self.count) else counted(int(self.count), "trial")
        if self.budget:
            count = f"trials for {self.budget:g} trainings' worth of steps in all"
        self.output.line(Text.assemble(("Sweep ", "bold"), literal(folder)))
        before = f"{counted(done, 'trial')} done already. " if done else ""
        self.output.note(f"{before}Running {count}, {jobs} at a time, {place}.")

    @property
    def is_due(self) -> bool:
        return self._live is not None and time.monotonic() - self._last > _SECONDS_BETWEEN_FRAMES

    def update(self, running: Mapping[int, float], stopping: bool) -> None:
        """Show progress. `running` maps each running trial's number to its seconds so far."""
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
        self._ended.pop(trial["number"], None)
        self._ended[trial["number"]] = trial
        if self._live is None or trial["status"] == Status.FAILED:
            figure = f"{self.sweep['metric']} {number(trial['value'])}"
            figure = trial["error"].partition("\n")[0] if trial["error"] else figure
            self.output.note(
                f"[{self._position()}] trial {trial['number']} {_status_text(trial)} "
                f"({params_text(trial)}): {figure}".replace(" ():", ":")
            )
            self._last = time.monotonic()

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self.output.warn(message)

    def _done(self) -> tuple[float, float]:
        """How much is done, and of how much: in trainings, or in trials with the skipped ones."""
        if self.budget:
            return round(self.sweep.get("trainings", 0), 1), self.budget
        settings, trials = self.sweep["settings"], self.sweep["trials"]
        begun = {trial["setting"] for trial in self._ended.values()}
        spared = (
            trials[n]["status"] == Status.SKIPPED for s in begun for n in settings[s]["trials"]
        )
        return min(self.count, len(self._ended) + sum(spared)), self.count

    def _position(self) -> str:
        done, whole = self._done()
        return f"{done:g}" + ("" if math.isinf(whole) else f"/{whole:g}")

    def _frame(self, running: Mapping[int, float]) -> RenderableType:
        room = max(1, self.output.console.height - 8)
        going = [
            self.sweep["trials"][n] | {"status": Status.RUNNING, "seconds": seconds}
            for n, seconds in list(running.items())[:room]
        ]
        latest = min(_LATEST_TRIALS, room - len(going))
        ended = [trial for number, trial in self._ended.items() if number not in running]
        rows = [*(ended[-latest:] if latest else ()), *going]
        keys = varied_keys(rows)
        figures = (str(self.sweep["metric"]), "epoch", "time")
        columns = [
            Column("trial", "right", overflow="cut"),
            *(Column(key, "left", overflow="cut") for key in keys),
            *(Column(head, "right", overflow="widen") for head in figures),
            Column("status", "left", overflow="widen"),
        ]
        cells = []
        for row in rows:
            numbers = number(row["value"]), number(row["epochs"]), duration(row["seconds"])
            params, status = _param_cells(row, keys), status_cell(row["status"])
            cells.append([str(row["number"]), *params, *numbers, status])
        return Group(Board(columns, cells), self._bar())

    def _bar(self) -> Table:
        (done, whole), elapsed = self._done(), time.monotonic() - self._began
        figures = [duration(elapsed)]
        if done > self._done_before and not math.isinf(whole):
            left = elapsed * max(0, whole - done) / (done - self._done_before)
            figures.append(f"{duration(left)} left")
        if best := self.sweep["best"]:
            figures.append(f"best {number(best['value'])} (trial {best['trial']})")
        bar = ProgressBar(None if math.isinf(whole) else whole, done, 24)
        grid = Table.grid(padding=(0, 2))
        grid.add_row(Text(self._position(), "cyan"), bar, Text("  ".join(figures), no_wrap=True))
        return grid


def show_leaderboard(output: Output, sweep: SweepRecord) -> None:
    show_outcome(output, sweep, top=20)
    output.warn_each(sweep.get("caveats", ()))
    command = f"runner resume {argument(short_path(sweep['dir']))}"
    if sweep["status"] != Status.FINISHED:
        retry = ", and retry failures" if sweep["status"] == Status.FAILED else ""
        output.note(f"To continue{retry}: {command}")
    elif any(trial["status"] == Status.PENDING for trial in sweep["trials"]):
        if "trainings" in sweep:
            lifted = "sweep.budget=null sweep.minutes=null"
            output.note(f"The budget or the time is used up. To run the rest: {command} {lifted}")
        else:
            output.note(f"The time is up. To run the rest: {command} sweep.minutes=null")


def show_trials(output: Output, sweep: SweepRecord) -> None:
    """For a dry run: a line for each trial, with its overrides as `runner train` takes them."""
    width = len(str(len(sweep["trials"]) - 1))
    for trial in sweep["trials"]:
        label = Text(f"{trial['number']:>{width}}  ", "dim")
        output.line(label + literal(shlex.join(trial["overrides"])))
    learns = sweep["sampler"] in ("auto", "tpe")
    later = " The search chooses any others from the results." if learns else ""
    output.note(f"{counted(len(sweep['trials']), 'trial')}.{later} Nothing was written.")


def leaderboards(sweep: SweepRecord, top: int | None) -> list[Board]:
    """The ranking, the best settings' other metrics, and the importance of each key."""
    standings = Standings.of_sweep(sweep, top) if is_repeated(sweep) else None
    boards = [_ranking(sweep, top, standings)]
    if "front" in sweep:
        boards.append(front_board(sweep))
    if standings:
        standings.groups = standings.groups[:_DETAILED_SETTINGS]
        if others := list(map(standings.on, standings.headline_metrics())):
            # The caption can't say "Bold", as nothing is bold in a pipe or a log.
            boards.append(overview_board(standings, others, leader="First row"))
            boards[-1].title = "Other metrics"
    if shares := sweep.get("importance"):
        boards.append(_importance(shares))
    return boards


def front_board(sweep: SweepRecord) -> Board:
    """The settings that nothing beats on all of `sweep.objectives`, best in the first one first."""
    front, modes = [sweep["settings"][n] for n in sweep["front"]], sweep["objectives"]
    keys, rows = varied_keys(front), []
    for setting in sorted(front, key=lambda each: losses_of(each, sweep) or []):
        values = [number_cell(setting["objectives"][name], metric=name) for name in modes]
        rows.append([Cell(_span(setting["trials"])), *_param_cells(setting, keys), *values])
    scores = [Column(heading(n), "right", overflow="widen", better=m) for n, m in modes.items()]
    means = "Means over repeats. " if is_repeated(sweep) else ""
    caption = f"{means}Metrics are those of the weights with the best {sweep['metric']}."
    return Board(
        ["trials" if means else "trial", *keys, *scores], rows, title="Front", caption=caption
    )


def verdict_lines(sweep: SweepRecord) -> list[str]:
    """What `sweep.seeds=auto` has found, if the sweep has that."""
    if not (verdict := sweep.get("verdict")):
        return []
    settings = [sweep["settings"][number] for number in verdict["settings"]]
    names, seeds = first_few(map(params_text, settings), 5, "; "), counted(verdict["seeds"], "seed")
    most = max((len(each["trials"]) for each in settings), default=0)
    more = f"runner resume {argument(short_path(sweep['dir']))} sweep.max_seeds={2 * most}"
    line = {
        "open": "No verdict yet: seeds are still to be added.",
        "unopposed": "No verdict: that takes two settings that finish.",
        "leads": f"Verdict after {seeds}: {names} leads clearly.",
        "tie": f"Verdict after {seeds}: a tie, within {verdict['margin']:g}, of {names}.",
        "undecided": f"Undecided after {seeds}, between {names}. Say what difference doesn't "
        f"matter with sweep.margin, or go on: {more}",
    }[verdict["outcome"]]
    out = [each for each in sweep["settings"] if "race" in each and each["race"]["role"] == "out"]
    others = f"Not tested, having failed or trailed in the search: {counted(len(out), 'setting')}."
    return [line, others] if out and settings[:1] else [line]


def sweep_conclusions(sweep: SweepRecord) -> list[str]:
    """Sentences that say whether the best setting's lead is more than noise."""
    settings, metric = list(filter(has_rank, sweep["settings"])), sweep["metric"]
    if not settings or not metric:
        return []
    standings, folder = Standings.of_sweep(sweep), argument(short_path(sweep["dir"]))
    keys = [key for key in standings.keys if key not in REPEAT_KEYS]
    notes = caveats(standings, [metric])
    if len(settings) == 1 or sweep.get("verdict", {}).get("outcome") == "open":
        return verdict_lines(sweep) + notes
    if not keys:
        return ["The settings differ only in their seed or fold, so the best is luck.", *notes]
    if keys != standings.keys:
        pooled = Standings(keys, group_by(standings.runs, keys))
        command = f"runner compare {folder} --group-by {shlex.quote(','.join(keys))}"
        advice = f"Seeds or folds are ranked as settings here. To average over them: {command}"
        return [advice, *conclusion(pooled, pooled.on(metric)), *notes]
    if not is_repeated(sweep):
        advice = f"To add some: runner resume {folder} sweep.seeds=5"
        return [f"There are too few repeats to tell a lead from noise. {advice}", *notes]
    lines = verdict_lines(sweep) + conclusion(standings, standings.on(metric))
    standings.groups = standings.groups[:_DETAILED_SETTINGS]
    if tested := [name for name in standings.headline_metrics() if name.startswith("test/")]:
        lines += conclusion(standings, standings.on(tested[0]))
    return lines + notes


def value_text(value: object) -> str:
    """A parameter's value, as short as it can be and still be told from others."""
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, list):
        return f"[{','.join(map(value_text, value))}]"
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def params_text(row: SettingRecord | TrialRecord) -> str:
    return " ".join(f"{key}={value_text(value)}" for key, value in row["params"].items())


def _status_text(trial: TrialRecord) -> str:
    """The status, and for a paused trial how far it got, as its value is only from there."""
    if trial["status"] == Status.PAUSED and (total := trial.get("total_steps")):
        return f"paused at {trial['steps'] / total:.0%}"
    return str(trial["status"])


def status_counts(trials: Sequence[TrialRecord]) -> str:
    counts = Counter(trial["status"].replace("_", " ") for trial in trials)
    return ", ".join(f"{count} {status}" for status, count in counts.items())


def show_outcome(output: Output, sweep: SweepRecord, top: int | None) -> None:
    """The leaderboards, every failure with its reason, and the best setting."""
    for table in leaderboards(sweep, top):
        output.show(table)
    trials = sweep["trials"]
    noun = "trial" if len(trials) == 1 else "trials"
    lines: list[Text | str] = [f"{len(trials)} {noun}: {status_counts(trials) or 'none started'}."]
    if saved := sum(trial.get("steps_shared", 0) for trial in trials):
        whole = sum(trial["steps"] for trial in trials)
        lines.append(f"Common steps were trained once, which saved {saved:,} of {whole:,}.")
    if any(trial["status"] == Status.PAUSED for trial in trials):
        steps, trainings = sweep.get("steps_trained", 0), sweep.get("trainings", 0)
        share = "of which the search's were" if "verdict" in sweep else "as many as"
        lines.append(f"They took {steps:,} steps, {share} {trainings:.1f} full trainings.")
        if not sweep["best"]:
            lines.append("No setting has finished, so none is ranked.")
    by_reason: dict[str, list[TrialRecord]] = {}
    for trial in trials:
        if trial["status"] == Status.FAILED:
            reason = trial.get("details") or trial["error"] or "No reason was recorded."
            by_reason.setdefault(reason, []).append(trial)
    for reason, failed in by_reason.items():
        for trial in failed:
            params = params_text(trial)
            label = (f"Trial {trial['number']} failed", "bold red")
            lines.append(Text.assemble(label, literal(f": {params}" if params else "")))
        lines.append("\n".join(f"  {line}" for line in reason.splitlines()))
    if best := sweep["best"]:
        own = (trials[n] for n in sweep["settings"][best["setting"]]["trials"])
        repeats = sum(t["status"] in COMPLETE and "selected" not in t for t in own)
        metric = str(sweep["metric"])
        value = f"{heading(metric)} {score(metric, best['value'])}"
        value += f", the mean of {repeats} repeats" if repeats > 1 else ""
        lines.append(Text.assemble(("Best: ", "bold green"), literal(value)))
        lines += sweep_conclusions(sweep)
        is_fold = ", one fold of that setting" if "refit" in best else ""
        lines.append(f"Folder{is_fold}: {short_path(best['dir'])}")
        lines.append(f"Reproduce: {best['command']}")
        if "refit" in best:
            folder = argument(short_path(sweep["dir"]))
            lines.append(f"Refit on all folds: {best['refit']}")
            lines.append(f"Or average the folds: runner predict {folder} INPUT -o FILE")
    for line in lines:
        output.line(line)


def _param_cells(row: SettingRecord | TrialRecord, keys: Sequence[str]) -> list[Cell]:
    params = row["params"]
    return [Cell(value_text(params[key]) if key in params else "", style="setting") for key in keys]


def _ranking(sweep: SweepRecord, top: int | None, standings: Standings | None) -> Board:
    """The leaderboard. Given `standings`, each setting also gets an interval and a verdict."""
    settings, metric = ranked(sweep), str(sweep["metric"])
    keys, standing = varied_keys(settings), standings and standings.on(metric)
    rows = []
    for place, setting in enumerate(settings[:top]):
        numbers, is_ranked = setting["trials"], has_rank(setting)
        found = standing.estimates[place] if standing and is_ranked else None
        value = mean_text(metric, found) if found else score(metric, setting["mean"])
        status = sweep["trials"][numbers[0]]["status"] if len(numbers) == 1 else setting["status"]
        last: list[Cell | Text] = [status_cell(status)]
        if status == Status.PAUSED:
            last = [Text(_status_text(sweep["trials"][numbers[0]]), STATUS_STYLES[status])]
        if standing and is_ranked:
            last = [interval_cell(standing, place), Cell(verdict_text(standing, place))]
        elif standing:
            last.insert(0, Cell("-"))
        rank = Text(str(place + 1) if is_ranked else "", "dim")
        mean = Cell(value, style="best" if is_ranked and place == 0 else "")
        rows.append([rank, _span(numbers), *_param_cells(setting, keys), mean, *last])
    head = heading(metric) + (f"\nmean ± {spread_name()}" if standing else "")
    columns = [
        Column("#", "right", overflow="cut"),
        Column("trials" if standing else "trial", "right", overflow="cut"),
        *(Column(key, "left") for key in keys),
        Column(head, "right", overflow="widen"),
    ]
    if standing:
        columns.append(Column(INTERVAL, "right", overflow="cut"))
        columns.append(Column("against #1", "left", overflow="cut"))
    else:
        columns.append(Column("status", "left", overflow="widen"))
    more = len(settings) - len(rows)
    caption = Text(f"{more} more in sweep.json" if more else "")
    return Board(columns, rows, title="Leaderboard", caption=caption)


def _span(numbers: Sequence[int]) -> str:
    if len(numbers) > 1 and list(numbers) == list(range(numbers[0], numbers[-1] + 1)):
        return f"{numbers[0]}-{numbers[-1]}"
    return ",".join(map(str, numbers))


def _importance(shares: Mapping[str, float]) -> Board:
    rows = [
        [Cell(key, style="setting"), f"{share:.0%}", "█" * round(share * _BAR_WIDTH)]
        for key, share in shares.items()
    ]
    bar = Column(align="left", overflow="cut", min_width=_BAR_WIDTH)
    return Board([Column(), Column(align="right", overflow="cut"), bar], rows, title="Importance")
