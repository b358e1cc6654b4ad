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
from runner.results.entries import COMPLETE, RunOrSweep, SweepEntry, read_entries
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
    is_one_folder = len({entry.path.parent for entry in entries}) == 1
    names = labels_of(entries) if is_one_folder else [str(entry.path) for entry in entries]
    labels, found = dict(zip(entries, names, strict=True)), dict[RunOrSweep, Result]()
    for place, entry in enumerate(sorted(entries, key=_what_it_reads), 1):
        output.note(f"[{place}/{len(entries)}] {labels[entry]}")
        try:
            found[entry] = evaluate(entry.path)
        except (Exception, SystemExit) as error:
            reason = output.hide(summarise(error))
            if reason not in (each.error for each in found.values()):
                output.error(error, debug)
            found[entry] = Result.empty(str(entry.path.absolute()), Status.FAILED).ended_by(error)
            found[entry].error = reason
    results = [found[entry] for entry in entries]
    output.show(_board(names, results))
    if failed := [labels[entry] for entry in entries if found[entry].error]:
        output.warn(f"{counted(len(failed), 'run')} could not be scored: {first_few(failed)}.")
    status = Status.FAILED if failed else Status.FINISHED
    return Evaluations(format=FORMAT, status=status.value, runs=results)


def _finished_runs(entries: Sequence[RunOrSweep], output: Output) -> list[RunOrSweep]:
    every = (e.read_trials() if isinstance(e, SweepEntry) else [e] for e in entries)
    runs = list({run.path.resolve(): run for each in every for run in each}.values())
    if names := [f"{run.path} ({run.status})" for run in runs if run.status not in COMPLETE]:
        output.note(f"Left out, as they have not finished: {first_few(names)}.")
    if len(names) == len(runs):
        raise UserError("None of these runs has finished. `runner ls` lists them.")
    return [run for run in runs if run.status in COMPLETE]


def _what_it_reads(entry: RunOrSweep) -> str:
    """A sort key by which runs with the same code and data follow each other, and can share it."""
    data = [item for item in entry.settings.items() if item[0].startswith("data.")]
    return f"{entry.code} {data}"


def _board(labels: Sequence[str], results: Sequence[Result]) -> Board:
    names = list(dict.fromkeys(name for result in results for name in result.metrics))
    repeated = repeated_names([result.metrics for result in results])
    names = [name for name in names if not (name in repeated or mirrors_accuracy(name, names))]
    rows = [
        [label, status_cell(result.status), *(number_cell(result.metrics.get(n)) for n in names)]
        for label, result in zip(labels, results, strict=True)
    ]
    return Board(["run", "status", *names], rows, title="Evaluation")
