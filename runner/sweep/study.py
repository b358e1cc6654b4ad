"""Optuna's study of a sweep, in a journal file that trials on any machine can share."""

import json
from pathlib import Path

import optuna
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock

from runner.common.files.atomic import writing

NAME = "sweep"
_SECONDS_TO_BREAK_LOCK = 5


class _Journal(JournalFileBackend):
    """Without a disk flush for each line, as a lost line is made up for from sweep.json."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lock = JournalFileOpenLock(str(path), _SECONDS_TO_BREAK_LOCK)
        super().__init__(str(path), self.lock)

    def append_logs(self, logs: list[dict[str, object]]) -> None:
        lines = "".join(json.dumps(log, separators=(",", ":")) + "\n" for log in logs)
        with writing(self.path):
            self.lock.acquire()
            try:
                with self.path.open("ab") as file:
                    file.write(lines.encode())
            finally:
                self.lock.release()


def storage_at(path: Path) -> JournalStorage:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    return JournalStorage(_Journal(path))
