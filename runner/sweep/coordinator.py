"""The loop that keeps a launcher busy until the sweep is done."""

from __future__ import annotations

import shutil
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from runner.common.files.atomic import writing
from runner.common.files.json_files import write_json
from runner.common.processes.signals import Signals, overdue_message
from runner.common.secrets import Secrets
from runner.common.status import Status
from runner.display.sweeps import SweepProgress
from runner.errors import DataError, RunnerError, StoreError, UserError
from runner.store.run_folder import RunFolder
from runner.store.sweep_records import TrialRecord
from runner.sweep.agenda import Agenda
from runner.sweep.basis import Guard
from runner.sweep.families import Families
from runner.sweep.launchers.base import Launcher, Requirements, TrialExit
from runner.sweep.state import changed_settings
from runner.sweep.trial import TrialSpec

_MAX_ATTEMPTS = 4
"""How often a trial is started if its machine keeps being lost."""
_ALWAYS_SAVED = 100
"""Up to this many trials, a search saves sweep.json before each start."""
_SECONDS_BETWEEN_SAVES = 1.0


class Coordinator:
    def __init__(
        self,
        guard: Guard,
        launcher: Launcher,
        agenda: Agenda,
        needs: Requirements,
        progress: SweepProgress,
        debug: bool,
    ) -> None:
        self.guard, self.state, self.options = guard, guard.state, needs.options
        self.launcher, self.agenda, self.progress, self.debug = launcher, agenda, progress, debug
        self._secrets = Secrets(needs.environment)
        self.families = Families(self.state, guard.basis.number)
        self.signal = 0
        self._stopping = False
        self._data_has_changed = False
        self._running: dict[int, tuple[TrialSpec, float]] = {}
        """The running trials by number, each with the time of its start."""
        self._machines_lost: Counter[int] = Counter()
        self._began = time.monotonic() - self.state.record["seconds"]
        self._save_at = self._stop_at = 0.0

    def _interrupt(self, signal: int) -> None:
        """Have the trials save and exit. A signal handler may call this."""
        self.signal, self._stopping = signal, True

    def run(self, signals: Signals) -> None:
        signals.forward_to(self._interrupt)
        try:
            while self._start_more():
                self._tick()
                self.families.update()
                time.sleep(self.launcher.poll_seconds)
                if overdue := signals.overdue:
                    self.launcher.kill()
                    self.progress.warn(overdue_message())
                for number, exit in self.launcher.ended().items():
                    self._on_exit(self.state.trials[number], exit)
                if overdue:
                    break
        except BaseException:
            with suppress(StoreError):
                self._save()
            raise
        self.state.record["status"] = Status.INTERRUPTED if self.signal else self.state.end_status
        self._save(durable=True)
        self.agenda.write_journal()

    def _start_more(self) -> bool:
        """Fill the launcher's free places. Returns whether any trial is running."""
        while len(self._running) < self.launcher.jobs and not self._stopping:
            if self._data_has_changed:
                break
            seconds = time.monotonic() - self._began
            if (trial := self.agenda.next_trial(seconds, self.families.holds)) is None:
                break
            self._start(trial)
        return bool(self._running)

    def _start(self, trial: TrialRecord) -> None:
        number, pause = trial["number"], self.agenda.pause_point(trial)
        # A resume can't guess what was drawn. In a large sweep, that loses only seconds of work.
        if self.agenda.scheduler and len(self.state.trials) <= _ALWAYS_SAVED:
            self._save()
            self.state.folder.upload()
        try:
            config = self.state.plan.compose_trial(trial["overrides"], trial["dir"])
            self.guard.before_trial(trial, config.changed({}), self.launcher)
        except UserError as error:  # A drawn value may be wrong where its interval's ends aren't.
            self._data_has_changed |= isinstance(error, DataError)
            self._fail(trial, str(error))
            return
        code, minutes = self.guard.basis.kept_code, self.options.trial_minutes
        spec = TrialSpec(number, Path(trial["dir"]), config, code, self.debug, minutes, pause)
        is_timed = "seconds" in self.state.record.get("objectives", ())  # Each times its own steps.
        if not is_timed and (self.launcher.shares_files or not self.state.folder.address):
            spec = replace(spec, sharing=self.families.begin(trial))
        spec.reply.clear()
        self.launcher.start(spec)
        trial["status"] = Status.INTERRUPTED  # The right status if this process is killed.
        self.state.update_setting(self.state.settings[trial["setting"]])
        self._running[number] = spec, time.monotonic()

    def _tick(self) -> None:
        """Repeat a request to stop, save, and show progress, each when it is due."""
        now = time.monotonic()
        if self._stopping and now >= self._stop_at:
            self.launcher.stop()
            self._stop_at = now + 1
        if now >= self._save_at or self.progress.is_due:
            for number in self._running:
                self.state.read_result(self.state.trials[number])
            if now >= self._save_at:
                self._save()
            since = {number: now - began for number, (_, began) in self._running.items()}
            self.progress.update(since, self._stopping)

    def _on_exit(self, trial: TrialRecord, exit: TrialExit) -> None:
        self.guard.record_fingerprints(self.state.trials[number] for number in self._running)
        spec, began = self._running.pop(trial["number"])
        trial["seconds"] = round(trial["seconds"] + time.monotonic() - began, 2)
        self.families.end(trial)
        report = spec.read_report()
        spec.reply.clear()
        if report:
            self.launcher.preload(report.imported)
            for warning in report.warnings:
                self.progress.warn(warning)
        result, log = self.state.read_result(trial), _move_log(spec)
        if (changed := self.guard.after_trial(trial, self.launcher)) is not None:
            self._data_has_changed = True
            self._fail(trial, str(changed))
            return
        has_paused = report is not None and report.status == Status.PAUSED
        # In a bucket, a trial that has trained may still fail to upload its result.
        is_unsent = self.state.folder.address and not (report and report.status.is_done)
        if result is not None and ((result.status.is_done and not is_unsent) or has_paused):
            if (resumed := changed_settings(trial)) is None:
                self._record(trial, result.status)
            else:
                self._fail(trial, resumed.reason)
            return
        if report and report.status == Status.FAILED and not exit.timed_out:
            error, details = report.error, report.details
        elif not exit.timed_out and (self._stopping or self._requeue(trial, exit)):
            return
        else:
            error = self._secrets.hide(exit.reason)
            if report and not (exit.lost or exit.explains_signal or exit.timed_out):
                error = "The process was told to stop, and saved its state."
            details = error + (f"\nWhat it printed is in {log}" if log else "")
        if result is not None and result.status != Status.FAILED:
            result.status, result.error = Status.FAILED, error
            with suppress(RunnerError), (folder := RunFolder(spec.folder)).editing():
                write_json(folder.result, result)
        self._fail(trial, error, details)

    def _requeue(self, trial: TrialRecord, exit: TrialExit) -> bool:
        """Queue a trial again if its machine was lost, and it has attempts left."""
        self._machines_lost[trial["number"]] += exit.lost
        if again := exit.lost and self._machines_lost[trial["number"]] < _MAX_ATTEMPTS:
            self.progress.warn(f"Trial {trial['number']} will be resumed. {exit.reason}")
            self.agenda.retry(trial)
        return again

    def _fail(self, trial: TrialRecord, error: str | None, details: str | None = None) -> None:
        trial["error"], trial["details"] = (t and self._secrets.hide(t) for t in (error, details))
        trial["value"] = None
        self._stopping |= self.options.fail_fast
        self._record(trial, Status.FAILED)

    def _record(self, trial: TrialRecord, status: Status) -> None:
        trial["status"] = status
        self.state.update_setting(self.state.settings[trial["setting"]])
        self.agenda.ended(trial)
        self.progress.ended(trial)

    def _save(self, durable: bool = False) -> None:
        began = time.monotonic()
        self.state.record["seconds"] = round(began - self._began, 2)
        self.state.save(durable)
        # A large sweep saves less often, so that saving takes at most 2% of the time.
        self._save_at = began + max(_SECONDS_BETWEEN_SAVES, 50 * (time.monotonic() - began))


def _move_log(spec: TrialSpec) -> Path | None:
    """Move what the process printed into its run's folder. Returns where it is, if anywhere."""
    with suppress(OSError, RunnerError), writing(spec.log):
        if not spec.log.stat().st_size:
            spec.log.unlink()
            return None
        if not (folder := RunFolder(spec.folder)).is_run:
            return spec.log
        kept = spec.folder / "output.log"
        with folder.editing(), spec.log.open("rb") as source, kept.open("ab") as target:
            shutil.copyfileobj(source, target)
        spec.log.unlink()
        return kept
    return None
