"""Weights & Biases."""

import base64
import io
import os
from typing import Any

from runner.errors import ConfigError, RunnerError, import_extra
from runner.hooks.loggers.base import Artefact, Bookmark, Row, Tracker, as_table, values_in

_MODES = (None, "online", "offline", "disabled")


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
        (run.folder / "wandb").mkdir(parents=True, exist_ok=True)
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
        self._bookmark = Bookmark(run.folder / "wandb")
        # W&B can't go back, so steps that it has are not sent again.
        self._first = self._session.step if online else self._bookmark.step
        self._last = self._first - 1
        return self._first

    def send_rows(self, rows: list[Row]) -> None:
        for row in rows:
            self._log(values_in(row), row["step"])
        self._bookmark.move(max(self._first, self._last))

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
                self._bookmark.move(self._last + 1)
        finally:
            if self._owns_service:
                self._wandb.teardown()  # Its helper process would outlive a forked trial.
