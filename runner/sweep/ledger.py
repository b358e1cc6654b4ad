"""sweep.json: the settings, their trials, and how each stands."""

import statistics
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from runner.common.files import FORMAT, read_json, write_json
from runner.errors import StoreError
from runner.results.ranking import ranked
from runner.store.records import Outcome
from runner.store.run_folder import DONE, RunFolder
from runner.sweep.folder import SweepFolder
from runner.sweep.importance import importance
from runner.sweep.space import Point, identity, params_of

Row = dict[str, Any]
OVER = (*DONE, "skipped", "failed")
"""The statuses of a trial that this sitting has no more to do with."""


class SweepResult(Outcome):
    """The content of sweep.json. `result.best` is the same as `result["best"]`."""

    @property
    def exit_code(self) -> int:
        return super().exit_code or int(self["status"] == "failed")


def new_record(folder: SweepFolder, identifier: str | None, name: str, now: datetime) -> Row:
    return {
        "format": FORMAT,
        "dir": str(folder.path),
        "id": identifier,
        "name": name,
        "created": now.isoformat(timespec="milliseconds"),
        "status": "interrupted",
        **dict.fromkeys(("metric", "mode", "sampler")),
        "seconds": 0,
        **dict.fromkeys(("best", "importance")),
        "trials": [],
        "settings": [],
    }


class Ledger:
    """The trials' own folders have the last word, so this file may lag them without harm."""

    def __init__(self, folder: SweepFolder, content: Row) -> None:
        self.folder = folder
        self.content = content
        self.trials: list[Row] = content["trials"]
        self.settings: list[Row] = content["settings"]
        self.known = {identity(setting["overrides"]) for setting in self.settings}

    def knows(self, point: Point) -> bool:
        return identity(point) in self.known

    def add_setting(self, point: Point) -> Row:
        setting = {"number": len(self.settings), "params": params_of(point)}
        setting |= {"overrides": list(map(str, point)), "trials": [], "status": "pending"}
        self.settings.append(setting | {"mean": None, "spread": None})
        self.known.add(identity(point))
        return self.settings[-1]

    def add_repeats(
        self, setting: Row, repeats: Sequence[Point], words: Callable[[list[str]], list[str]]
    ) -> None:
        """The trials that the setting lacks. More seeds only ever add to the end of `repeats`."""
        for repeat in repeats[len(setting["trials"]) :]:
            number = len(self.trials)
            added = {k: v for k, v in params_of(repeat).items() if k != "split.folds"}
            self.trials.append(
                {
                    "number": number,
                    "setting": setting["number"],
                    "dir": str(self.folder.trial(number)),
                    "overrides": words([*setting["overrides"], *map(str, repeat)]),
                    "params": setting["params"] | added,
                    "status": "pending",
                    **dict.fromkeys(("value", "error", "details")),
                    **dict.fromkeys(("steps", "epochs", "seconds"), 0),
                }
            )
            setting["trials"].append(number)
        self.settle(setting)

    def trials_of(self, setting: Row) -> list[Row]:
        return [self.trials[number] for number in setting["trials"]]

    def read_result(self, trial: Row) -> Row | None:
        """Bring the trial's figures up to date with its folder, and return its result.json."""
        try:
            result = RunFolder(trial["dir"]).read_result()
        except StoreError:
            return None
        best = result["best"]
        value = best["value"] if best else result["metrics"].get(self.content["metric"])
        trial.update(value=value, steps=result["steps"], epochs=result["epochs"])
        return result

    def reopen(self) -> None:
        """Whatever isn't done gets another turn, failures included."""
        for trial in self.trials:
            result = self.read_result(trial)
            if result is not None:
                trial["status"] = result["status"] if result["status"] in DONE else "interrupted"
            elif (
                trial["status"] not in DONE
            ):  # A finished trial's folder may have been cleared out.
                trial.update(status="pending", value=None)
            trial.update(error=None, details=None)
        for setting in self.settings:
            self.settle(setting)

    def settle(self, setting: Row) -> None:
        trials = self.trials_of(setting)
        if any(trial["status"] == "pruned" for trial in trials):
            for trial in (trial for trial in trials if trial["status"] == "pending"):
                trial["status"] = "skipped"
        statuses = {trial["status"] for trial in trials}
        values = [t["value"] for t in trials if t["status"] in DONE and t["value"] is not None]
        if statuses <= {"finished", "early_stopped"}:
            status = "finished"
        elif statuses == {"pending"}:
            status = "pending"
        else:
            status = next(
                (each for each in ("failed", "pruned") if each in statuses), "interrupted"
            )
        setting.update(
            status=status,
            mean=statistics.fmean(values) if values else None,
            spread=statistics.stdev(values) if len(values) > 1 else None,
        )

    def save(self, command: Callable[[list[str]], str], durable: bool = False) -> None:
        scored = [s for s in ranked(self.content) if s["mean"] is not None]
        finished = [setting for setting in scored if setting["status"] == "finished"]
        self.content["best"] = (
            self._best(self.settings[finished[0]["number"]], command) if finished else None
        )
        self.content["importance"] = importance(
            [setting["params"] for setting in finished], [setting["mean"] for setting in finished]
        )
        write_json(self.folder.record, self.content, durable)

    def _best(self, setting: Row, command: Callable[[list[str]], str]) -> Row:
        choose = max if self.content["mode"] == "max" else min
        scored = (trial for trial in self.trials_of(setting) if trial["value"] is not None)
        trial = choose(scored, key=lambda trial: trial["value"])
        words = list(trial["overrides"])
        if not any(word.startswith("trainer.threads=") and "auto" not in word for word in words):
            with suppress(StoreError, KeyError):  # The last bits depend on it.
                words.append(
                    f"trainer.threads={read_json(Path(trial['dir'], 'run.json'))['threads']}"
                )
        return {
            "setting": setting["number"],
            "params": setting["params"],
            "value": setting["mean"],
            "trial": trial["number"],
            "dir": trial["dir"],
            "overrides": trial["overrides"],
            "command": command(words),
        }
