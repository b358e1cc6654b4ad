"""Weights & Biases."""

import base64
import io
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.errors import ConfigError, RunnerError, import_extra
from runner.hooks.loggers.base import Artefact, Row, Tracker, as_table, values_in

_MODES = (None, "online", "offline", "disabled")
_BLOCK = 32768
_HEADER = struct.Struct("<IHB")


class WandB(Tracker):
    """An argument that is None is left to W&B's own variables and settings."""

    title = "W&B"

    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        group: str | None = None,
        tags: list[str] | None = None,
        mode: str | None = None,
    ) -> None:
        super().__init__()
        if mode not in _MODES:
            raise ConfigError(f"mode must be online, offline or disabled, not '{mode}'.")
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        self._wandb = import_extra("wandb", "wandb")
        self.options = {"project": project, "entity": entity, "group": group, "tags": tags}
        self.mode = mode
        self._session: Any = None

    def open(self) -> int:
        wandb, run = self._wandb, self.run
        # A session that the user's own code began is theirs to end.
        self._owns_service = "WANDB_SERVICE" not in os.environ
        quiet = {"silent": True, "console": "off"}
        known = wandb.setup(wandb.Settings(**quiet, **{"mode": self.mode} if self.mode else {}))
        mode = self.mode or known.settings.mode
        online = mode not in ("offline", "dryrun", "disabled")
        # W&B would ask for a key at a prompt, under the progress bar.
        if online and not wandb.login(prompt=False, verify=False):
            raise RunnerError("not logged in: run `wandb login`, or add loggers.wandb.mode=offline")
        options = dict(self.options)
        if (sweep := run.sweep) and not (options["group"] or known.settings.run_group):
            options["group"] = f"{sweep.get('name')}-{sweep.get('id')}"
        run.folder.mkdir(parents=True, exist_ok=True)
        held_offline = 0 if online else _steps_held_offline(run.folder / "wandb")
        self._session = wandb.init(
            id=run.id,
            name=run.title,
            dir=run.folder,
            mode=mode,
            resume="allow" if online else None,
            reinit="create_new" if wandb.run else None,
            config=run.config,
            allow_val_change=True,
            settings=wandb.Settings(**quiet),
            **options,
        )
        # W&B can't go back, so steps that it has are not sent again.
        self._first = self._session.step if online else held_offline
        self._last = self._first - 1
        return self._first

    def send_rows(self, rows: list[Row]) -> None:
        for row in rows:
            self._log(values_in(row), row["step"])

    def _log(self, values: dict[str, Any], step: int) -> None:
        if step >= self._first:
            self._last = max(self._last, step)
            self._session.log(values, step=self._last)
        else:
            self._session.summary.update(values)

    def send_artefact(self, name: str, artefact: Artefact, step: int) -> None:
        if not (table := as_table(artefact)):
            return
        columns, rows = table
        if images := artefact.get("images"):
            columns = ["image", *columns]
            rows = [[self._image(each), *row] for each, row in zip(images, rows, strict=True)]
        # W&B refuses a repeated head, and a column of mixed kinds unless it is told.
        columns = [f"{c} ({n})" if c in columns[:n] else c for n, c in enumerate(columns)]
        data = self._wandb.Table(columns=columns, data=rows, allow_mixed_types=True)
        self._log({name: data}, step)

    def _image(self, encoded: str | None) -> Any:
        from PIL import Image

        return encoded and self._wandb.Image(Image.open(io.BytesIO(base64.b64decode(encoded))))

    def close(self, status: str | None) -> None:
        session, self._session = self._session, None
        try:
            if session is not None:
                session.summary["status"] = status
                session.finish(exit_code=int(status in ("failed", "interrupted", None)))
        finally:
            if self._owns_service:
                self._wandb.teardown()  # Its helper process would outlive a forked trial.


def _steps_held_offline(folder: Path) -> int:
    """The step after the last one on disk. A killed run's last seconds never got there."""
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted(folder.glob("offline-run-*/*.wandb"), reverse=True):
        for raw in reversed(list(_records(file.read_bytes()))):
            with suppress(Exception):  # At worst, steps are sent twice.
                if (record := Record.FromString(raw)).HasField("history"):
                    return int(record.history.step.num) + 1
    return 0


def _records(log: bytes) -> Iterator[bytes]:
    """W&B has no reader for its file, which is a LevelDB log after a header of its own."""
    at, record = _HEADER.size, b""
    while at + _HEADER.size <= len(log):
        _, size, kind = _HEADER.unpack_from(log, at)
        at += _HEADER.size + size
        record += log[at - size : at]
        if kind in (1, 4) and at <= len(log):  # Whole, or the last piece.
            yield record
            record = b""
        if -at % _BLOCK < _HEADER.size:
            at += -at % _BLOCK
