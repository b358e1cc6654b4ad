"""The loop that keeps a launcher busy until the sweep is done."""

from __future__ import annotations

import shutil
import time
from collections import Counter, deque
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from runner.common.files import read_json, write_json
from runner.display.sweep_progress import SweepProgress
from runner.errors import StoreError, UserError
from runner.store.run_folder import DONE, RunFolder
from runner.sweep.launchers.base import Ending, Launcher
from runner.sweep.ledger import OVER, Ledger, Row
from runner.sweep.plan import Plan
from runner.sweep.trial import Order

if TYPE_CHECKING:
    from runner.sweep.search import Search

_TRIES = 4
"""For a trial whose machine keeps being lost."""
_HOPELESS = 10
"""A search that only time limits ends if it has nothing but this many failures."""
_SECONDS_BETWEEN_SAVES = 1.0


class Coordinator:
    def __init__(
        self,
        plan: Plan,
        ledger: Ledger,
        launcher: Launcher,
        search: Search | None,
        progress: SweepProgress,
        debug: bool,
    ) -> None:
        self.plan, self.ledger, self.launcher, self.search = plan, ledger, launcher, search
        self.options, self.progress, self.debug = plan.options, progress, debug
        self.signal = 0
        """Set from a signal's handler. The trials are then asked to save and leave."""
        self._gave_up = False
        self._may_ask = self.options["sampler"] != "grid"
        waiting = (trial for trial in ledger.trials if trial["status"] not in OVER)
        self._waiting = deque(sorted(waiting, key=lambda trial: trial["status"] == "pending"))
        self._running: dict[int, tuple[Order, float]] = {}
        self._losses: Counter[int] = Counter()
        self._began = time.monotonic() - ledger.content["seconds"]
        self._save_at = self._stop_at = 0.0

    def run(self) -> None:
        try:
            while True:
                self._fill()
                if not self._running:
                    break
                self._keep_up()
                time.sleep(self.launcher.pause)
                for number, ending in self.launcher.ended().items():
                    self._conclude(self.ledger.trials[number], ending)
        except BaseException:
            with suppress(StoreError):
                self._save()
            raise
        failed = any(trial["status"] == "failed" for trial in self.ledger.trials)
        status = "interrupted" if self.signal else "failed" if failed else "finished"
        self.ledger.content["status"] = status
        self._save(durable=True)

    @property
    def _stopping(self) -> bool:
        return bool(self.signal) or self._gave_up

    def _fill(self) -> None:
        while len(self._running) < self.launcher.jobs and not self._stopping:
            if (trial := self._next()) is None:
                return
            self._start(trial)

    def _next(self) -> Row | None:
        minutes = self.options["minutes"]
        in_time = minutes is None or time.monotonic() - self._began < minutes * 60
        for trial in self._waiting:
            setting = self.ledger.settings[trial["setting"]]
            first = self.ledger.trials[setting["trials"][0]]
            # The pruner judges a setting by its first repeat, so the others await the verdict.
            awaits = self.options["pruner"] and trial is not first and first["status"] not in OVER
            begun = setting["status"] != "pending"
            if trial["status"] not in OVER and not awaits and (in_time or begun):
                self._waiting.remove(trial)
                return trial
        return self._ask() if in_time and self._may_ask else None

    def _ask(self) -> Row | None:
        ledger, most = self.ledger, self.options["trials"]
        statuses = Counter(setting["status"] for setting in ledger.settings)
        hopeless = statuses["failed"] >= _HOPELESS and not statuses.keys() & set(DONE)
        if self.search is None or (len(ledger.settings) >= most if most else hopeless):
            return None
        point = self.search.ask(len(ledger.settings), ledger.known)
        if point is None:
            self._may_ask = False
            return None
        setting = ledger.add_setting(point)
        ledger.add_repeats(setting, self.plan.repeats(point), self.plan.words)
        self._save()  # First: a resume can't guess what was drawn.
        first, *others = ledger.trials_of(setting)
        self._waiting.extend(others)
        return first

    def _start(self, trial: Row) -> None:
        setting = self.ledger.settings[trial["setting"]]
        in_study = self.search.enter(setting) if self.search else None
        pruning = None
        if (
            self.options["pruner"]
            and in_study is not None
            and trial["number"] == setting["trials"][0]
        ):
            pruning = {"journal": self.ledger.folder.journal, "number": in_study}
            pruning |= {name: self.options[name] for name in ("pruner", "grace")}
        try:
            config = self.plan.compose_trial(trial["overrides"], trial["dir"])
        except UserError as error:  # A drawn value that the ends of its interval didn't betray.
            return self._record(trial, {"status": "failed", "error": str(error)})
        order = Order(trial["number"], Path(trial["dir"]), config, pruning, self.debug)
        order.outcome.unlink(missing_ok=True)
        self.launcher.start(order)
        trial["status"] = "interrupted"  # Which stays true if we are killed.
        self.ledger.settle(setting)
        self._running[trial["number"]] = order, time.monotonic()
        return None

    def _keep_up(self) -> None:
        now = time.monotonic()
        if self._stopping and now >= self._stop_at:
            self.launcher.stop()
            self._stop_at = now + 1
        if now >= self._save_at or self.progress.is_due:
            for number in self._running:
                self.ledger.read_result(self.ledger.trials[number])
            if now >= self._save_at:
                self._save()
            since = {number: now - began for number, (_, began) in self._running.items()}
            self.progress.update(since, self._stopping)

    def _conclude(self, trial: Row, ending: Ending) -> None:
        order, began = self._running.pop(trial["number"])
        trial["seconds"] = round(trial["seconds"] + time.monotonic() - began, 2)
        outcome: Row = {}
        with suppress(StoreError):
            outcome = read_json(order.outcome)
        order.outcome.unlink(missing_ok=True)
        self.launcher.learn(outcome.get("imported", ()))
        for warning in outcome.get("warnings", ()):
            self.progress.warn(warning)
        result, log = self.ledger.read_result(trial), _file_away(order)
        if result is not None and result["status"] in DONE:
            return self._record(trial, result)
        if outcome.get("status") != "failed":
            self._losses[order.number] += ending.lost
            if self._stopping or (ending.lost and self._losses[order.number] < _TRIES):
                if not self._stopping:
                    self.progress.warn(f"Trial {order.number} will be resumed. {ending.reason}")
                    self._waiting.appendleft(trial)
                return None
            was_told = outcome and not (ending.lost or ending.definite)
            reason = (
                "The process was told to stop, and saved its state." if was_told else ending.reason
            )
            where = f"\nWhat it printed is in {log}" if log else ""
            outcome = {"status": "failed", "error": reason, "details": reason + where}
        if result is not None and result["status"] != "failed":
            with suppress(StoreError):
                failure = {"status": "failed", "error": outcome["error"]}
                write_json(RunFolder(order.folder).result, result | failure)
        return self._record(trial, outcome)

    def _record(self, trial: Row, outcome: Row) -> None:
        trial.update(status=outcome["status"], error=outcome.get("error"))
        if trial["status"] == "failed":
            trial.update(value=None, details=outcome.get("details"))
            self._gave_up |= self.options["fail_fast"]
        setting = self.ledger.settings[trial["setting"]]
        self.ledger.settle(setting)
        if self.search and all(each["status"] in OVER for each in self.ledger.trials_of(setting)):
            self.search.tell(setting)
        self.progress.ended(trial)

    def _save(self, durable: bool = False) -> None:
        began = time.monotonic()
        self.ledger.content["seconds"] = round(began - self._began, 2)
        self.ledger.save(self.plan.command, durable)
        cost = time.monotonic() - began
        self._save_at = began + max(_SECONDS_BETWEEN_SAVES, 50 * cost)


def _file_away(order: Order) -> Path | None:
    """Move what the process printed into its run's folder. Returns where it is, if anywhere."""
    with suppress(OSError):
        if not order.log.stat().st_size:
            order.log.unlink()
            return None
        if not RunFolder(order.folder).is_run:
            return order.log
        kept = order.folder / "output.log"
        with order.log.open("rb") as source, kept.open("ab") as target:
            shutil.copyfileobj(source, target)
        order.log.unlink()
        return kept
    return None
