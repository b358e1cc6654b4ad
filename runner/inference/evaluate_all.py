"""runner eval for several runs, or for all of a sweep's trials."""

from collections.abc import Callable, Sequence
from pathlib import Path

from runner.common.failures import summarise
from runner.common.files.json_files import FORMAT
from runner.common.status import Status
from runner.common.words import counted, first_few
from runner.display.board import Board, number_cell, status_cell
from runner.display.output import Output
from runner.errors import UserError
from runner.results.compare import labels_of
from runner.results.entries import COMPLETE, RunEntry, RunOrSweep, SweepEntry, read_entries
from runner.results.find import locate_all
from runner.results.metrics import mirrors_accuracy, repeated_names
from runner.store.records import Outcome, Result


class Evaluations(Outcome):
    """What `--json` prints: a result for each run, of which some may have failed."""

    runs: list[Result]

    @property
    def exit_code(self) -> int:
        """2 only if every run was refused, as for a mistake in the command."""
        codes = {result.exit_code for result in self.runs}
        return codes.pop() if len(codes) == 1 else 1


def evaluate_each(
    names: Sequence[str],
    all_trials: bool,
    evaluate: Callable[[Path], Result],
    output: Output,
    debug: bool,
) -> Evaluations:
    """Score each run in turn. One that fails is reported, and the others go on."""
    entries = read_entries(locate_all(names), check_alone=False)
    entries = _finished_runs(entries, output) if all_trials else entries
    labels, results, explained = labels_of(entries), [], set()
    for place, (entry, label) in enumerate(zip(entries, labels, strict=True), 1):
        output.note(f"[{place}/{len(entries)}] {label}")
        try:
            results.append(evaluate(entry.path))
        except (Exception, SystemExit) as error:
            results.append(Result.empty(str(entry.path.absolute()), Status.FAILED).ended_by(error))
            results[-1].error = reason = output.hide(summarise(error))
            if reason not in explained:
                explained.add(reason)
                output.error(error, debug)
    output.show(_board(labels, results))
    if failed := [label for label, each in zip(labels, results, strict=True) if each.error]:
        output.warn(f"{counted(len(failed), 'run')} could not be scored: {first_few(failed)}.")
    status = Status.FAILED if failed else Status.FINISHED
    return Evaluations(format=FORMAT, status=status.value, runs=results)


def _finished_runs(entries: Sequence[RunOrSweep], output: Output) -> list[RunOrSweep]:
    """The runs and the sweeps' trials. Those with the same code and data are next to each other."""
    every = (e.read_trials() if isinstance(e, SweepEntry) else [e] for e in entries)
    runs = list({run.path.resolve(): run for each in every for run in each}.values())
    if names := [f"{run.path} ({run.status})" for run in runs if run.status not in COMPLETE]:
        output.note(f"Left out, as they have not finished: {first_few(names)}.")
    alike: dict[str, list[RunEntry]] = {}
    for run in (run for run in runs if run.status in COMPLETE):
        data = {key: value for key, value in run.settings.items() if key.startswith("data.")}
        alike.setdefault(repr([run.code, data]), []).append(run)
    if not alike:
        raise UserError("None of these runs has finished. `runner ls` lists them.")
    return [run for group in alike.values() for run in group]


def _board(labels: Sequence[str], results: Sequence[Result]) -> Board:
    names = list(dict.fromkeys(name for result in results for name in result.metrics))
    repeated = repeated_names([result.metrics for result in results])
    names = [name for name in names if not (name in repeated or mirrors_accuracy(name, names))]
    rows = [
        [label, status_cell(result.status), *(number_cell(result.metrics.get(n)) for n in names)]
        for label, result in zip(labels, results, strict=True)
    ]
    return Board(["run", "status", *names], rows, title="Evaluation")
